from argparse import Namespace
from dataclasses import replace

import msgspec

from nodeagent.azure import size_lookup
from nodeagent.cli import render
from nodeagent.config.schema import Config
from nodeagent.model import terminal
from nodeagent.model.errors import Cause, Failure, printable
from nodeagent.model.facts import Facts, System
from nodeagent.nvidia.driver import systems
from nodeagent.operations import inputs
from nodeagent.plan import inventory, planner
from nodeagent.system import files


def _system(name: str) -> System:
    if not (rule := systems.DATA.systems.get(name.lower())):
        raise Failure(Cause.USAGE, f"--os must be one of {', '.join(systems.DATA.systems)}")
    return System(name.lower(), rule.title)


def _this_machine(config: Config) -> Facts:
    facts = inventory.gather()
    try:
        return size_lookup.with_size(config, facts)
    except Failure as failure:
        if size_lookup.needs_size(config, facts):
            raise
        terminal.say(f"warning: E{failure.cause.code} {failure.message}; the choice does not depend on it")
        return facts


def run(options: Namespace) -> int:
    sku, root = options.sku, options.root
    if root and not root.is_dir():
        raise Failure(Cause.USAGE, f"--root {root} is not a directory")

    # A machine that is described in full takes nothing from this one's configuration.
    is_described_in_full = sku and options.os
    default_root = None if is_described_in_full else files.ROOT
    config = inputs.configuration(options.config, root or default_root, options.from_cse_env)
    planner.refuse_unworkable(config)
    config = msgspec.structs.replace(config, sku=sku or config.sku)
    if root:
        facts = inventory.gather(root.absolute())
    elif sku or (config.sku and options.os):
        facts = Facts(system=inventory.gather().system, azure=True)
    else:
        facts = _this_machine(config)
    if options.os:
        facts = replace(facts, system=_system(options.os))
    plan = planner.plan(config, facts)

    lines = plan.story() + [f"warning: {warning}" for warning in plan.warnings]
    for step in plan.steps:
        after = f"after {', '.join(step.after)}" if step.after else ""
        lines.append(f"  {step.id:<22}{step.summary:<28}{after}".rstrip())
    render.report(options.output, plan.document(), map(printable, lines))
    return 0
