"""Takes a loaded driver out of the way of another, but only where nothing is using it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from nodeagent.engine.step import Drifted, Fine, Verdict
from nodeagent.features.dcgm.services import DCGM, EXPORTER
from nodeagent.features.imex.host_daemon import IMEX
from nodeagent.kube import kubelet
from nodeagent.kube.plugins import DRA_DRIVER, PLUGINS
from nodeagent.model import paths
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.facts import Driver
from nodeagent.model.log import note
from nodeagent.nvidia.driver import driverfiles
from nodeagent.nvidia.fabric import FABRIC_MANAGER
from nodeagent.nvidia.host import Host, HostStep
from nodeagent.nvidia.kernel import follower
from nodeagent.nvidia.kernel.modules import GPU_RESET, GRIDD
from nodeagent.nvidia.persistence import PERSISTENCED
from nodeagent.plan import inventory
from nodeagent.system import kernel, processes
from nodeagent.system.packages.contract import Manager
from nodeagent.system.stored import records, state
from nodeagent.system.units import machines, systemd

_NAMED = 20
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
        raise Failure(failure.cause, why, transient=failure.transient, severity="pending") from None


def no_way_back(why: str, wanted: str) -> Failure:
    hint = f"`nodeagent upgrade --to {wanted} --without-rollback` goes on all the same"
    return Failure(Cause.UPGRADE_REFUSED, f"{why}; {hint}")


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


def _own_units(upgrading: bool) -> list[str]:
    """In the order in which they stop. Fabric manager is stopped only for a staged swap and for `reset`."""
    inside = [machine.unit(each.unit) for machine in machines.running() for each in PLUGINS]
    fabric = []
    if upgrading or records.is_upgrading():
        fabric = [IMEX, FABRIC_MANAGER]
    elif systemd.drop_in(IMEX).exists():
        fabric = [IMEX]
    return [*inside, *(each.unit for each in PLUGINS), EXPORTER.unit, DCGM.unit, GRIDD, *fabric, PERSISTENCED]


def refuse_if_busy(upgrading: bool = False) -> None:
    own = (*_own_units(upgrading), paths.SERVICE)
    users = [
        processes.describe(pid)
        for pid in processes.holding("/dev/nvidia")
        if processes.unit_of(pid) not in own
    ]
    if running := kubelet.find():
        users += [f"pod {name}" for name in running.pods_with_gpus()]
    if FABRIC_MANAGER not in own and systemd.unit(FABRIC_MANAGER).active:
        users.append(f"{FABRIC_MANAGER}, which the agent stops only to change the driver's version")
    if users:
        more = f" and {len(users) - _NAMED} more" if len(users) > _NAMED else ""
        raise Failure(Cause.GPUS_BUSY, f"the driver is used by {', '.join(users[:_NAMED])}{more}")


def unload(upgrading: bool = False) -> None:
    refuse_if_busy(upgrading)
    note("stopping the driver's units and unloading it")
    units = [unit for unit in _own_units(upgrading) if systemd.unit(unit).active]
    modules = [module for module in _UNLOAD_ORDER if kernel.has_loaded(module)]
    state.update(cuda_passed=None)  # From here on, a stopped fabric manager or a silent NVML is no outage.
    follower.stop_listening()
    for unit in _own_units(upgrading):
        systemd.stop(unit, Cause.GPUS_BUSY)
        if unit == DRA_DRIVER.unit:
            refuse_if_busy(upgrading)  # No pod can get a GPU now, but one may have got it just before.
    if inventory.pci()[1]:
        if inventory.gather().azure:  # It gives a guest no way to reset its GPUs.
            state.update(reboot_after=inventory.boot_id())
        else:
            state.owe(GPU_RESET)
    for module in modules:
        if not (result := kernel.unload(module)).ok:
            # A user inside the kernel shows in no list. The node goes back to how it was.
            state.update(reboot_after=None)
            state.settle(GPU_RESET)
            for name in reversed(modules):
                kernel.load(name)
            for unit in reversed(units):
                systemd.start(unit, Cause.UNIT_START_FAILED)
            raise Failure(Cause.GPUS_BUSY, result.why)


@dataclass(frozen=True, kw_only=True)
class OldModuleOut(HostStep):
    """For an upgrade to packages that somebody else has already installed."""

    cause = Cause.GPUS_BUSY

    def check(self, host: Host) -> Verdict:
        driver = driverfiles.find_driver()
        if driver.loaded and driver.on_disk and driver.loaded.version != driver.on_disk.version:
            return Drifted(f"{driver.loaded.version} is still loaded")
        return Fine("no other version is loaded")

    def apply(self, host: Host) -> None:
        unload()
