from argparse import Namespace
from dataclasses import replace

from nodeagent.cli.upgrade import swap
from nodeagent.model.errors import Cause, Failure
from nodeagent.operations.upgrade import request


def run(options: Namespace) -> int:
    context = request.prepare_upgrade("rollback")
    if not (target := context.record.previous):
        raise Failure(Cause.UPGRADE_REFUSED, "no upgrade has left a driver to go back to")
    target = replace(target, module=target.module or context.current.module)
    way_back = context.current if context.current != target else None
    return swap(context, target, way_back, options, must_be_tried=False)
