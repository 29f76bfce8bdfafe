"""Takes a loaded driver out of the way of another, but only where nothing is using it."""

from nodeagent.errors import Cause, Failure
from nodeagent.facts import Driver
from nodeagent.host import dpkg, driverfiles, inventory, kernel, kubelet, processes, state, systemd
from nodeagent.log import note
from nodeagent.steps.fabric import FABRIC_MANAGER
from nodeagent.steps.persistence import PERSISTENCED
from nodeagent.steps.plugins import PLUGINS

_OWN_UNITS = (*(plugin.unit for plugin in PLUGINS), PERSISTENCED)
_UNLOAD_ORDER = (
    "nvidia_drm",
    "nvidia_modeset",
    "nvidia_uvm",
    "nvidia_peermem",
    "nvidia_fs",
    "gdrdrv",
    "nvidia",
)


def refuse_foreign(found: Driver) -> None:
    """apt can only replace what apt installed."""
    library = driverfiles.library()
    if library and not dpkg.owns(library):
        raise Failure(
            Cause.GPU_CLAIMED, f"{library} belongs to no package, so it cannot be replaced: {found}"
        )
    if found.loaded and not library and found.loaded.version != state.load().driver:
        why = f"nvidia {found.loaded.version} is loaded with no library here, as by a driver container"
        raise Failure(Cause.GPU_CLAIMED, why)


def refuse_if_busy() -> None:
    users = [
        processes.describe(pid)
        for pid in processes.holding("/dev/nvidia")
        if processes.unit_of(pid) not in _OWN_UNITS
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
    units = [unit for unit in _OWN_UNITS if systemd.unit(unit).active]
    modules = [module for module in _UNLOAD_ORDER if kernel.has_loaded(module)]
    for unit in _OWN_UNITS:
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
