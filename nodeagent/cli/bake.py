import sys
from argparse import Namespace

from nodeagent.cli import render
from nodeagent.model import terminal
from nodeagent.operations import bake
from nodeagent.system import configfiles


def run(options: Namespace) -> int:
    loaded = configfiles.load(options.config)
    plan = bake.plan_image(loaded, options.sku)
    bake.claim_builder(plan)
    terminal.say("\n".join([*plan.story(), *(f"warning: {warning}" for warning in plan.warnings)]))
    steps = []
    for step, verdict in bake.run_steps(plan):
        print(f"  {render.mark('done', sys.stderr)} {step.summary:<22}  {verdict.message}", file=sys.stderr)
        steps.append({"id": step.id, "message": verdict.message})
    bake.enable_agent(loaded)
    driver = plan.document()["driver"]
    document = {"sku": options.sku, "kernel": plan.facts.kernel, "driver": driver, "steps": steps}
    render.report(options.output, document, [f"baked for {options.sku}; the agent starts at the next boot"])
    return 0
