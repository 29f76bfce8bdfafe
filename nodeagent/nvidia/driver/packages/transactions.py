"""The guards around a package transaction."""

import os
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from nodeagent.model.errors import Cause, Failure
from nodeagent.nvidia.driver import driverfiles
from nodeagent.nvidia.driver.packages import toolchain
from nodeagent.nvidia.driver.packages.recipes import driver_packages
from nodeagent.system import programs
from nodeagent.system.packages.contract import Manager, Package, Request, Transaction
from nodeagent.system.stored import state
from nodeagent.system.units import jobs

T = TypeVar("T")
_KERNEL = r"linux-image-.*|kernel(-core|-hwe|-mshv|-64k|-modules(-core)?)?"


@dataclass(frozen=True)
class Want:
    """A package at any version. What it provides will do from elsewhere too, unless it is half installed."""

    package: str
    provides: tuple[str, ...]  # Programs, absolute paths, or modules as KERNEL/NAME.ko.

    def is_missing(self, installed: dict[str, Package]) -> bool:
        def exists(thing: str) -> bool:
            if thing.endswith(".ko"):
                return driverfiles.is_indexed(*thing.removesuffix(".ko").split("/"))
            return os.path.exists(thing) if thing.startswith("/") else bool(programs.find(thing))

        package = installed.get(self.package)
        return not all(map(exists, self.provides)) or bool(package and not package.whole)


def headers(manager: Manager, kernel: str) -> Want:
    return Want(manager.headers(kernel), (f"/lib/modules/{kernel}/build",))


def build_tools(manager: Manager, kernel: str) -> list[str]:
    """The missing tools for that kernel that a repository has. The build is tried without the rest."""
    return [name for name in toolchain.missing_tools(kernel) if manager.offered(name)]


def build_module(manager: Manager, kernel: str) -> None:
    """For a kernel that came after the driver's package, whose scripts therefore did not."""
    result = jobs.run(manager.job, [["dkms", "autoinstall", "-k", kernel]], manager.job_seconds)
    if not result.ok:
        raise Failure(Cause.PACKAGE_INSTALL_FAILED, result.why)


def clear_torn(manager: Manager) -> None:
    """Takes back the agent's own install if it was cut off in mid-unpack, and can be made again."""
    added = state.load().packages
    halves = {name: each for name, each in manager.installed().items() if name in added and not each.whole}
    if any(each.torn and manager.offered(name) for name, each in halves.items()):
        manager.discard(list(halves))


def vetted(
    manager: Manager, request: Request, may_change: Collection[str] | None = (), may_remove: bool = False
) -> Transaction:
    """Simulates the request, and refuses its side effects. `may_change` of None allows any driver package."""
    transaction = manager.simulate(request)
    touched = transaction.added | transaction.changed
    installed = manager.installed()
    of_driver = driver_packages(installed)
    held = {name for name, package in installed.items() if package.held} - of_driver
    harms = {f"remove {name}" for name in transaction.removed if not (may_remove and name in of_driver)}
    harms |= {f"change the kernel ({name})" for name in touched if re.fullmatch(_KERNEL, name)}
    harms |= {f"change {name}, which is held" for name in transaction.changed & held}
    if may_change is not None:
        # NSCQ goes with fabric manager, and is no part of the driver proper.
        others = (name for name in transaction.changed if name not in may_change and "nscq" not in name)
        harms |= {f"change {name}" for name in others if name in of_driver}
    if harms:
        raise Failure(
            Cause.PACKAGE_INSTALL_FAILED,
            f"refused, because {manager.name} would also {', '.join(sorted(harms)[:8])}",
        )
    return transaction


def cache_first(manager: Manager, resolve: Callable[[Manager], T]) -> tuple[Manager, T]:
    """Works out a transaction, from the cache alone if that is preferred and has all that it takes.

    Returns the manager that is to carry the transaction out, and what `resolve` made of it.
    """
    if manager.prefers_cache:
        cache = manager.cache_only()
        with suppress(Failure):
            return cache, resolve(cache)
    return manager, resolve(manager)


def install(manager: Manager, request: Request, transaction: Transaction) -> None:
    state.add_packages(transaction.added)
    manager.carry_out(request)


def unavailable(manager: Manager, index: Failure | None, cause: Cause, missing: list[str]) -> Failure:
    if manager.offline:
        return Failure(
            Cause.CACHED_PACKAGE_MISSING, f"neither the cache nor a local source has {', '.join(missing)}"
        )
    return index or Failure(cause, f"no repository has {', '.join(missing)}")
