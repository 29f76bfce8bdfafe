import sys
from argparse import Namespace
from dataclasses import replace

import msgspec

from nodeagent.cli import render
from nodeagent.engine.attempt import converge
from nodeagent.model import paths, terminal
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.status import blank
from nodeagent.nvidia.driver import driverfiles
from nodeagent.nvidia.host import Host
from nodeagent.operations import install
from nodeagent.operations.privileges import require_root
from nodeagent.plan import inventory, planner
from nodeagent.system import configfiles, files, locks
from nodeagent.system.stored import statusfile
from nodeagent.system.web import proxy


def run(options: Namespace) -> int:
    loaded = configfiles.load(options.config)
    config = msgspec.structs.replace(loaded.config, sku=options.sku)
    # The image boots its newest kernel on the named size, whatever the builder runs and is.
    kernel = driverfiles.newest_kernel()
    facts = replace(inventory.gather(), kernel=kernel, driver=driverfiles.find_driver(kernel=kernel))
    plan = planner.plan(config, replace(facts, gpus=None, switches=(), remembered_gpus=None, azure=True))
    if not plan.hardware.kinds:
        raise Failure(Cause.USAGE, plan.driver.reason)
    require_root("bake", "installs packages")
    if locks.take(paths.LOCK) is None or facts.driver.loaded:
        raise Failure(Cause.GPUS_BUSY, "bake is for a builder, and the agent or the driver runs here")
    statusfile.publish(blank("stopped"))  # A held lock with no status would read as a daemon that is stuck.

    proxy.adopt_environment_file()
    terminal.say("\n".join([*plan.story(), *(f"warning: {warning}" for warning in plan.warnings)]))
    steps = []
    for step in planner.bake_steps(plan):
        result = converge(step, Host())
        print(f"  {render.mark('done', sys.stderr)} {step.summary:<22}  {result.message}", file=sys.stderr)
        steps.append({"id": step.id, "message": result.message})

    if loaded.text is not None:
        files.write(paths.CONFIG, loaded.text, 0o600)
    install.catalog()
    install.units(gate=config.kubelet.gate)
    # Some systems apply their presets in full at an image's first boot, which would disable the agent.
    enabled = [paths.SERVICE, paths.GATE] if config.kubelet.gate else [paths.SERVICE]
    files.write(paths.PRESET, "".join(f"enable {unit}\n" for unit in enabled))
    document = {"sku": options.sku, "kernel": kernel, "driver": plan.document()["driver"], "steps": steps}
    render.report(options.output, document, [f"baked for {options.sku}; the agent starts at the next boot"])
    return 0
