from argparse import Namespace
from dataclasses import replace

from nodeagent.azure import size_lookup
from nodeagent.cli import render
from nodeagent.cli.follow import conclude, follow, not_in_force
from nodeagent.engine.retry import retried
from nodeagent.model.status import Milestone
from nodeagent.nvidia.driver.packages.companions import Installed
from nodeagent.nvidia.host import Host
from nodeagent.operations.control import refuse_if_paused
from nodeagent.operations.privileges import require_root
from nodeagent.operations.start import hand_over, kubelet_runs
from nodeagent.plan import inputs, inventory, planner
from nodeagent.system import configfiles
from nodeagent.system.stored import statusfile


def run(options: Namespace) -> int:
    # Whatever can be refused is refused before the machine, or the running configuration, changes.
    loaded = configfiles.load(options.config, from_cse=options.from_cse_env)
    planner.refuse_unworkable(loaded.config)
    require_root("start")
    refuse_if_paused()
    facts = inventory.gather()
    inputs.refuse_gke(facts)
    if (options.config or options.from_cse_env) and not size_lookup.needs_size(loaded.config, facts):
        for step in planner.plan(loaded.config, replace(facts, last_allocator=None)).steps:
            # Where nothing can be installed, what the driver has not brought will never come.
            if isinstance(step, Installed) and not step.manager and facts.driver.loaded:
                step.check(Host())

    since = retried(lambda: hand_over(loaded), 15)
    if options.wait == "none":
        render.report(options.output, statusfile.current(), ["started; follow it with `nodeagent status`"])
        return 0

    milestone: Milestone = options.wait or ("ready" if kubelet_runs() else "driver")
    # Unless it is asked to, `start` does not wait for a plugin that is somebody else's to run.
    without = "" if options.wait else "gpus-listed"
    status = follow(milestone, options.timeout, since, without)
    if not status["error"] and (error := not_in_force(status)):
        return render.failure(error, options.output == "json")
    then = (
        "; the agent runs no plugin here"
        if status["allocator"] == "none"
        else "; the plugin will follow kubelet"
    )
    return conclude(status, milestone, options.output, then, without)
