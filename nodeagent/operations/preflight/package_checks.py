"""The checks of `preflight` that concern packages. They run the package manager in a scratch directory."""

import os

from nodeagent.config.schema import Config
from nodeagent.model.errors import Cause, Failure
from nodeagent.nvidia.host import PendingInstall
from nodeagent.plan.plan import Plan
from nodeagent.system import locks, processes
from nodeagent.system.packages.contract import Manager
from nodeagent.system.packages.repository import fetch_key
from nodeagent.system.stored import state
from nodeagent.system.web import proxy


def _warning(cause: Cause, message: str) -> Failure:
    return Failure(cause, message, severity="warning")


def _pending(plan: Plan) -> list[PendingInstall]:
    return [install for step in plan.steps if (install := step.pending_install())]


def repositories(config: Config, plan: Plan) -> str:
    """Checks the key of each repository that a pending install needs.

    Where the cache comes first, only `packages` can tell whether a repository is needed.
    """
    proxy.adopt_environment_file()
    names = []
    for install in _pending(plan):
        manager = install.manager
        if not install.warns_with and manager.uses_repository and not manager.prefers_cache:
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
    ours = state.load().packages & installed.keys()
    if unfinished := sorted(name for name in ours if not installed[name].whole):
        why = f"not tried, because the agent first has to finish its install of {', '.join(unfinished[:8])}"
        raise _warning(Cause.PACKAGE_INSTALL_FAILED, why)
    if manager.simulation_needs_root and os.geteuid():
        raise _warning(Cause.NOT_ROOT, f"not tried, because {manager.name} simulates only for root")


def _can_be_tried(install: PendingInstall, plan: Plan) -> bool:
    """Whether the install can be simulated now. Some depend on what an earlier step will bring."""
    if install.follows_driver:
        return plan.driver.found and plan.facts.driver.library is not None
    return not (install.is_of_driver and any(step.supplies_driver_packages() for step in plan.steps))


def _rehearse(install: PendingInstall) -> frozenset[str]:
    """The packages that the install would add or change."""
    _require_a_quiet_host(install.manager)
    try:
        transaction = install.rehearse()
    except Failure as failure:
        if install.warns_with:
            raise _warning(install.warns_with, failure.message) from None
        raise
    return transaction.added | transaction.changed


def packages(config: Config, plan: Plan) -> str:
    """Checks the plan's downloads, and simulates its installs."""
    try:
        repositories(config, plan)
    except Failure as failure:
        raise _warning(failure.cause, "not tried, because the check of the repositories failed") from None
    for step in plan.steps:
        step.rehearse_download()
    names: set[str] = set()
    for install in _pending(plan):
        if _can_be_tried(install, plan):
            names |= _rehearse(install)
    return f"a simulated install of {len(names)} packages works" if names else "no install has to be tried"
