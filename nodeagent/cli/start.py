import os
import signal
import time
from argparse import Namespace
from dataclasses import replace

from nodeagent.cli import render
from nodeagent.cli.follow import conclude, follow, not_in_force
from nodeagent.cli.privileges import require_root
from nodeagent.engine.retry import retried
from nodeagent.kube import kubelet
from nodeagent.model import paths
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.status import Milestone
from nodeagent.nvidia.driver.packages.companions import Installed
from nodeagent.nvidia.host import Host
from nodeagent.operations import install
from nodeagent.operations.control import refuse_if_paused
from nodeagent.operations.upgrade import judging
from nodeagent.plan import inputs, inventory, planner
from nodeagent.system import configfiles, files, locks
from nodeagent.system.stored import statusfile
from nodeagent.system.units import systemd


def _hand_over(loaded: configfiles.Loaded) -> float:
    """Returns a moment after which the daemon checks everything under this configuration."""
    if (lock := locks.take(paths.START_LOCK)) is None:
        raise Failure(
            Cause.WAIT_TIMED_OUT, "another `nodeagent start` is installing its configuration", transient=True
        )
    try:
        systemd.unit(paths.SERVICE)  # Where systemd does not answer, nothing is written.
        if loaded.text is not None:
            files.write(paths.CONFIG, loaded.text, 0o600)
        if loaded.cse_text:
            files.write(paths.CSE_CONFIG, loaded.cse_text)
        judging.try_again(loaded.config)
        install.catalog()
        changed = install.units(gate=loaded.config.kubelet.gate)
        since, unit = time.monotonic(), systemd.unit(paths.SERVICE)
        if unit.active and not changed:
            systemd.signal(paths.SERVICE, signal.SIGHUP)
        else:
            systemd.start(paths.SERVICE, Cause.UNIT_START_FAILED, restart=unit.running)
        return since
    finally:
        os.close(lock)


def _kubelet_runs() -> bool:
    return bool(kubelet.find()) or retried(lambda: systemd.unit(kubelet.unit_name()).active, 15)


def run(options: Namespace) -> int:
    # Whatever can be refused is refused before the machine, or the running configuration, changes.
    loaded = configfiles.load(options.config, from_cse=options.from_cse_env)
    planner.refuse_unworkable(loaded.config)
    require_root("start")
    refuse_if_paused()
    facts = inventory.gather()
    inputs.refuse_gke(facts)
    if (options.config or options.from_cse_env) and not planner.needs_size(loaded.config, facts):
        for step in planner.plan(loaded.config, replace(facts, last_allocator=None)).steps:
            # Where nothing can be installed, what the driver has not brought will never come.
            if isinstance(step, Installed) and not step.manager and facts.driver.loaded:
                step.check(Host())

    since = retried(lambda: _hand_over(loaded), 15)
    if options.wait == "none":
        render.report(options.output, statusfile.current(), ["started; follow it with `nodeagent status`"])
        return 0

    milestone: Milestone = options.wait or ("ready" if _kubelet_runs() else "driver")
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
