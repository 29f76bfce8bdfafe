"""Stages a driver and records the wish for it. The daemon swaps it in, and goes on after a crash."""

from argparse import Namespace

from nodeagent.cli import render
from nodeagent.model.facts import satisfies
from nodeagent.operations.upgrade.request import carry_out, prepare_upgrade, stage
from nodeagent.system.web import proxy


def run(options: Namespace) -> int:
    context = prepare_upgrade("upgrade")
    current = context.current
    is_whole = context.facts.driver.library == current.driver
    proxy.adopt_environment_file()
    # On its branch already, a node moves on only for a full version.
    if satisfies(current.driver, options.to) and is_whole and not context.record.is_under_way:
        document = {"driver": current.driver, "previous": None, "changed": False}
        render.report(options.output, document, [f"driver {current.driver} is in use already"])
        return 0
    target = stage(context, options.to, keep_old=not options.without_rollback)
    if options.stage_only:
        document = {"driver": current.driver, "staged": target.driver, "changed": False}
        render.report(options.output, document, [f"driver {target.driver} is staged"])
        return 0
    way_back = current if is_whole and not options.without_rollback else None
    return carry_out(context, target, way_back, options, must_be_tried=not options.without_rollback)
