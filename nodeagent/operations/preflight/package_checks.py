"""The checks of `preflight` that concern packages. They run the package manager in a scratch directory."""

import os

from nodeagent.allocators.plugin_sources import PluginImage
from nodeagent.azure.aks_cache import AksImageUnpacked
from nodeagent.azure.aks_driver import AksDriverInstalled
from nodeagent.config.schema import Config
from nodeagent.engine.step import Drifted
from nodeagent.features.dcgm.services import Monitors
from nodeagent.model.errors import Cause, Failure
from nodeagent.nvidia.driver.packages.companions import Installed
from nodeagent.nvidia.driver.packages.install import DriverPackages
from nodeagent.nvidia.driver.runfile import RunfileInstalled
from nodeagent.nvidia.host import Host
from nodeagent.plan.planner import Plan
from nodeagent.system import locks, processes
from nodeagent.system.packages.contract import Manager
from nodeagent.system.packages.repository import fetch_key
from nodeagent.system.stored import state
from nodeagent.system.web import proxy

Install = DriverPackages | Installed


def _warning(cause: Cause, message: str) -> Failure:
    return Failure(cause, message, severity="warning")


def _pending(plan: Plan) -> list[tuple[Install, Manager]]:
    """The installs that have work to do, and whose failure would stop the node."""
    return [
        (step, step.manager)
        for step in plan.steps
        if isinstance(step, Install) and step.manager and step.milestone != "none" and step.missing()
    ]


def repositories(config: Config, plan: Plan) -> str:
    """Where the cache comes first, only `packages` can tell whether a repository is needed."""
    proxy.adopt_environment_file()
    names = []
    for _, manager in _pending(plan):
        if manager.uses_repository and not manager.prefers_cache:
            fetch_key(manager.repository)
            names.append(manager.repository.name)
    if not names:
        return "none is needed"
    return f"the keys of {' and '.join(dict.fromkeys(names))} are reachable and match"


def _require_a_quiet_host(manager: Manager) -> None:
    """Raises a warning where a rehearsal would fail for a reason that bring-up does not share."""
    if pid := locks.holder(manager.lock_file()):
        why = f"not tried, because {processes.describe(pid)} holds the package lock"
        raise _warning(Cause.PACKAGE_LOCK_HELD, why)
    installed = manager.installed()
    if halves := sorted(n for n in state.load().packages & installed.keys() if not installed[n].whole):
        why = f"not tried, because the agent first has to finish its install of {', '.join(halves[:8])}"
        raise _warning(Cause.PACKAGE_INSTALL_FAILED, why)
    if manager.simulation_needs_root and os.geteuid():
        raise _warning(Cause.NOT_ROOT, f"not tried, because {manager.name} simulates only for root")


def _can_be_tried(step: Install, plan: Plan) -> bool:
    """Some installs depend on what an earlier step will bring."""
    if isinstance(step, Installed):
        return step.locked is None or bool(plan.driver.found and plan.facts.driver.library)
    if plan.driver.found and plan.driver.source == "preinstalled":
        return not any(isinstance(each, AksImageUnpacked) and each.has_work() for each in plan.steps)
    return not any(isinstance(each, AksDriverInstalled) and each.has_work() for each in plan.steps)


def packages(config: Config, plan: Plan) -> str:
    try:
        repositories(config, plan)
    except Failure as failure:
        raise _warning(failure.cause, "not tried, because the check of the repositories failed") from None
    for step in plan.steps:
        if isinstance(step, PluginImage):
            step.check(Host())
        elif isinstance(step, RunfileInstalled) and isinstance(step.check(Host()), Drifted):
            step.rehearse()

    names: set[str] = set()
    for install, manager in _pending(plan):
        if _can_be_tried(install, plan):
            _require_a_quiet_host(manager)
            transaction = install.rehearse()
            names |= transaction.added | transaction.changed
    for step in plan.steps:
        if isinstance(step, Monitors) and step.packages.manager and step.packages.missing():
            _require_a_quiet_host(step.packages.manager)
            try:
                names |= step.packages.rehearse().added
            except Failure as failure:  # The node becomes ready without them.
                raise _warning(step.service.cause, failure.message) from None
    return f"a simulated install of {len(names)} packages works" if names else "no install has to be tried"
