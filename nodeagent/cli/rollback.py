from argparse import Namespace
from dataclasses import replace

from nodeagent.cli import upgrade
from nodeagent.model.errors import Cause, Failure


def run(options: Namespace) -> int:
    context = upgrade.prepare_upgrade("rollback")
    if not (target := context.record.previous):
        raise Failure(Cause.UPGRADE_REFUSED, "no upgrade has left a driver to go back to")
    target = replace(target, module=target.module or context.current.module)
    way_back = context.current if context.current != target else None
    return upgrade.carry_out(context, target, way_back, options, must_be_tried=False)
