from argparse import Namespace

from nodeagent.cli import upgrade
from nodeagent.errors import Cause, Failure
from nodeagent.plan import inputs


def run(options: Namespace) -> int:
    config, facts, current = upgrade.begin("rollback")
    record = inputs.upgrade_in_force(config, facts)
    if not (record and record.previous):
        raise Failure(Cause.UPGRADE_REFUSED, "no upgrade has left a driver to go back to")
    way_back = current if current != record.previous else None
    return upgrade.carry_out(upgrade.record_for(config, facts, record.previous, way_back), options)
