"""What holds the driver open, and how the agent takes that out of the way to unload it."""

from nodeagent.features.dcgm.services import DCGM, EXPORTER
from nodeagent.features.imex.host_daemon import IMEX
from nodeagent.kube import kubelet
from nodeagent.kube.distributions import flex
from nodeagent.kube.plugins import DRA_DRIVER, PLUGINS
from nodeagent.model import paths
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.log import note
from nodeagent.nvidia.fabric import FABRIC_MANAGER
from nodeagent.nvidia.kernel import follower, modprobe
from nodeagent.nvidia.kernel.modules import GPU_RESET
from nodeagent.nvidia.licence import GRIDD
from nodeagent.nvidia.persistence import PERSISTENCED
from nodeagent.plan import inventory
from nodeagent.system import identity, kernel, pci_bus, processes
from nodeagent.system.stored import records, state
from nodeagent.system.units import systemd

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


def _own_units(upgrading: bool) -> list[str]:
    """In the order in which they stop. Fabric manager is stopped only for a staged swap and for `reset`."""
    inside = [machine.unit(each.unit) for machine in flex.running() for each in PLUGINS]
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
    if pci_bus.nvidia_devices()[1]:
        if inventory.gather().azure:  # It gives a guest no way to reset its GPUs.
            state.update(reboot_after=identity.boot_id())
        else:
            state.owe(GPU_RESET)
    for module in modules:
        if not (result := modprobe.unload(module)).ok:
            # A user inside the kernel shows in no list. The node goes back to how it was.
            state.update(reboot_after=None)
            state.settle(GPU_RESET)
            for name in reversed(modules):
                modprobe.load(name)
            for unit in reversed(units):
                systemd.start(unit, Cause.UNIT_START_FAILED)
            raise Failure(Cause.GPUS_BUSY, result.why)
