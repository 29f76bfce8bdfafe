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
_MOST_HARMS_NAMED = 8


@dataclass(frozen=True)
class Want:
    """A package that is wanted at any version.

    The package is not needed if what it provides is there from elsewhere, unless it is half installed.
    """

    package: str
    provides: tuple[str, ...]  # Programs, absolute paths, or modules as KERNEL/NAME.ko.

    def is_missing(self, installed: dict[str, Package]) -> bool:
        def exists(thing: str) -> bool:
            if thing.endswith(".ko"):
                kernel, module = thing.removesuffix(".ko").split("/")
                return driverfiles.is_indexed(kernel, module)
            return os.path.exists(thing) if thing.startswith("/") else bool(programs.find(thing))

        package = installed.get(self.package)
        is_half_installed = package is not None and not package.whole
        return not all(map(exists, self.provides)) or is_half_installed


def headers(manager: Manager, kernel: str) -> Want:
    """The kernel's headers, which DKMS needs."""
    return Want(manager.headers(kernel), (f"/lib/modules/{kernel}/build",))


def build_tools(manager: Manager, kernel: str) -> list[str]:
    """The missing tools for that kernel that a repository has. The build is tried without the rest."""
    return [name for name in toolchain.missing_tools(kernel) if manager.offered(name)]


def build_module(manager: Manager, kernel: str) -> None:
    """Run DKMS for a kernel that came after the driver's package, whose scripts did not build for it."""
    result = jobs.run(manager.job, [["dkms", "autoinstall", "-k", kernel]], manager.job_seconds)
    if not result.ok:
        raise Failure(Cause.PACKAGE_INSTALL_FAILED, result.why)


def clear_half_unpacked(manager: Manager) -> None:
    """Takes back the agent's own install if it was cut off in mid-unpack, and can be made again."""
    added = state.load().packages
    half_installed = {
        name: package for name, package in manager.installed().items() if name in added and not package.whole
    }
    if any(package.half_unpacked and manager.offered(name) for name, package in half_installed.items()):
        manager.discard(list(half_installed))


def vetted(
    manager: Manager, request: Request, may_change: Collection[str] | None = (), may_remove: bool = False
) -> Transaction:
    """Simulate the request, and raise Failure if it has side effects that are not allowed.

    `may_change` names the driver's packages that may change, and None allows all of them. `may_remove`
    allows the removal of the driver's packages.
    """
    transaction = manager.simulate(request)
    touched = transaction.added | transaction.changed
    installed = manager.installed()
    of_driver = driver_packages(installed)
    held = {name for name, package in installed.items() if package.held} - of_driver
    removable = of_driver if may_remove else set()
    harms = {f"remove {name}" for name in transaction.removed - removable}
    harms |= {f"change the kernel ({name})" for name in touched if re.fullmatch(_KERNEL, name)}
    harms |= {f"change {name}, which is held" for name in transaction.changed & held}
    if may_change is not None:
        # NSCQ goes with fabric manager, and is no part of the driver proper.
        others = (name for name in transaction.changed if name not in may_change and "nscq" not in name)
        harms |= {f"change {name}" for name in others if name in of_driver}
    if harms:
        raise Failure(
            Cause.PACKAGE_INSTALL_FAILED,
            f"refused, because {manager.name} would also {', '.join(sorted(harms)[:_MOST_HARMS_NAMED])}",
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
    """Carry out the request, after recording the packages that it adds as the agent's."""
    state.add_packages(transaction.added)
    manager.carry_out(request)


def unavailable(manager: Manager, index: Failure | None, cause: Cause, missing: list[str]) -> Failure:
    """The failure for packages that cannot be had. `index` is why the package index could not be updated."""
    if manager.offline:
        return Failure(
            Cause.CACHED_PACKAGE_MISSING, f"neither the cache nor a local source has {', '.join(missing)}"
        )
    return index or Failure(cause, f"no repository has {', '.join(missing)}")
