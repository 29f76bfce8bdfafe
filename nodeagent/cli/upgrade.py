from argparse import Namespace

from nodeagent.cli import render
from nodeagent.cli.follow import Story
from nodeagent.model.facts import Release, satisfies
from nodeagent.operations.upgrade.request import UpgradeContext, carry_out, prepare_upgrade, stage
from nodeagent.system.web import proxy


def swap(
    context: UpgradeContext,
    target: Release,
    way_back: Release | None,
    options: Namespace,
    must_be_tried: bool,
) -> int:
    """Have the daemon swap the driver, show its steps meanwhile, and report the result."""
    story = Story()
    try:
        record = carry_out(
            context,
            target,
            way_back,
            seconds=options.timeout,
            must_be_tried=must_be_tried,
            show=lambda status: story.tell(status, "ready"),
        )
    finally:
        story.clear()
    previous = record.previous.driver if record.previous else None
    document = {"driver": record.now.driver, "previous": previous, "changed": True}
    render.report(options.output, document, [f"driver {record.now.driver} is in use"])
    return 0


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
    return swap(context, target, way_back, options, must_be_tried=not options.without_rollback)
