"""The rules for replacing one driver with another."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from nodeagent.engine.step import Drifted, Fine, Verdict
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.facts import Driver
from nodeagent.nvidia.driver import driverfiles
from nodeagent.nvidia.driver.users import DriverUsers
from nodeagent.nvidia.host import Host, HostStep
from nodeagent.system.packages.contract import Manager
from nodeagent.system.stored import state
from nodeagent.system.units import systemd


@contextmanager
def reporting(old_driver_can_serve: bool, job: str) -> Iterator[None]:
    """Add to a Failure what has become of the old driver, if that one could serve.

    A change that failed before it touched a working driver leaves that one serving.
    """
    before = driverfiles.find_driver()
    try:
        yield
    except Failure as failure:
        if not (old_driver_can_serve and before.usable):
            raise
        old = before.usable.version
        # A module that was only unloaded is loaded again by the steps below.
        files_changed = replace(driverfiles.find_driver(), loaded=before.loaded) != before
        if files_changed or systemd.unit(job).running:
            why = f"{failure.message}; to go back, set driver.version to {old}"
            raise Failure(failure.cause, why, transient=failure.transient) from None
        why = f"{failure.message}; driver {old} stays in use"
        raise Failure(failure.cause, why, transient=failure.transient, severity="pending") from None


def no_way_back(why: str, wanted: str) -> Failure:
    """The refusal of an upgrade that could not be rolled back."""
    hint = f"`nodeagent upgrade --to {wanted} --without-rollback` goes on all the same"
    return Failure(Cause.UPGRADE_REFUSED, f"{why}; {hint}")


def refuse_foreign(found: Driver, manager: Manager) -> None:
    """Raise Failure for a driver that no package owns. A package manager replaces only what it installed."""
    library = driverfiles.library()
    if library and not manager.owns(library):
        raise Failure(
            Cause.GPU_CLAIMED, f"{library} belongs to no package, so it cannot be replaced: {found}"
        )
    if found.loaded and not library and found.loaded.version != state.load().driver:
        why = f"nvidia {found.loaded.version} is loaded with no library here, as by a driver container"
        raise Failure(Cause.GPU_CLAIMED, why)


@dataclass(frozen=True, kw_only=True)
class OldModuleOut(HostStep):
    """Unloads the old module, for an upgrade to packages that somebody else has already installed."""

    id: str = "old-module"
    summary: str = "no old module"
    users: DriverUsers

    role = "install"
    cause = Cause.GPUS_BUSY

    def check(self, host: Host) -> Verdict:
        driver = driverfiles.find_driver()
        if driver.loaded and driver.on_disk and driver.loaded.version != driver.on_disk.version:
            return Drifted(f"{driver.loaded.version} is still loaded")
        return Fine("no other version is loaded")

    def apply(self, host: Host) -> None:
        self.users.unload()
