"""Takes a loaded driver out of the way of another, but only where nothing is using it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from nodeagent.errors import Cause, Failure
from nodeagent.facts import Driver
from nodeagent.host import driverfiles, inventory, kernel, kubelet, machines, processes, state, systemd
from nodeagent.host.packages.contract import Manager
from nodeagent.log import note
from nodeagent.steps.dcgm import DCGM, EXPORTER
from nodeagent.steps.fabric import FABRIC_MANAGER
from nodeagent.steps.imex import IMEX
from nodeagent.steps.kernel import GRIDD
from nodeagent.steps.persistence import PERSISTENCED
from nodeagent.steps.plugins import PLUGINS

_OWN_UNITS = (*(each.unit for each in PLUGINS), EXPORTER.unit, DCGM.unit, GRIDD, PERSISTENCED)
_UNLOAD_ORDER = (
    "nvidia_drm",
    "nvidia_modeset",
    "nvidia_uvm",
    "nvidia_peermem",
    "nvidia_fs",
    "gdrdrv",
    "nvidia",
)


@contextmanager
def reporting(stopgap: bool, job: str) -> Iterator[None]:
    """A change that failed before it touched a working driver leaves that one serving."""
    before = driverfiles.find_driver()
    try:
        yield
    except Failure as failure:
        if not (stopgap and before.usable):
            raise
        old = before.usable.version
        # A module that was only unloaded is loaded again by the steps below.
        if replace(driverfiles.find_driver(), loaded=before.loaded) != before or systemd.unit(job).running:
            why = f"{failure.message}; to go back, set driver.version to {old}"
            raise Failure(failure.cause, why, transient=failure.transient) from None
        why = f"{failure.message}; driver {old} stays in use"
        raise Failure(failure.cause, why, transient=failure.transient, severity="degraded") from None


def refuse_foreign(found: Driver, manager: Manager) -> None:
    """A package manager can only replace what it installed."""
    library = driverfiles.library()
    if library and not manager.owns(library):
        raise Failure(
            Cause.GPU_CLAIMED, f"{library} belongs to no package, so it cannot be replaced: {found}"
        )
    if found.loaded and not library and found.loaded.version != state.load().driver:
        why = f"nvidia {found.loaded.version} is loaded with no library here, as by a driver container"
        raise Failure(Cause.GPU_CLAIMED, why)


def _own_units() -> list[str]:
    inside = [machine.unit(plugin.unit) for machine in machines.running() for plugin in PLUGINS]
    return [*inside, *[IMEX] * systemd.drop_in(IMEX).exists(), *_OWN_UNITS]


def refuse_if_busy() -> None:
    users = [
        processes.describe(pid)
        for pid in processes.holding("/dev/nvidia")
        if processes.unit_of(pid) not in _own_units()
    ]
    if running := kubelet.find():
        users += [f"pod {name}" for name in running.pods_with_gpus()]
    if systemd.unit(FABRIC_MANAGER).active:
        users.append(f"{FABRIC_MANAGER}, which the agent never stops")
    if users:
        raise Failure(
            Cause.GPUS_BUSY, f"the driver cannot be replaced while it is used by {', '.join(users[:8])}"
        )


def unload() -> None:
    refuse_if_busy()
    note("stopping the driver's units and unloading it")
    units = [unit for unit in _own_units() if systemd.unit(unit).active]
    modules = [module for module in _UNLOAD_ORDER if kernel.has_loaded(module)]
    for unit in _own_units():
        systemd.stop(unit, Cause.GPUS_BUSY)
    for module in modules:
        if not (result := kernel.unload(module)).ok:
            # A user inside the kernel shows in no list. The node goes back to how it was.
            for name in reversed(modules):
                kernel.load(name)
            for unit in reversed(units):
                systemd.start(unit, Cause.UNIT_START_FAILED)
            raise Failure(Cause.GPUS_BUSY, result.why)
    if inventory.pci()[1]:
        state.update(reboot_after=inventory.boot_id())
