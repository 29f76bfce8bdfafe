"""Fabric manager: on where there are NVSwitches, off where there are none. A live one is never stopped."""

import time
from dataclasses import dataclass

from nodeagent.engine.step import Drifted, Fine, Verdict, Waiting, held
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.events import EVIDENCE
from nodeagent.model.gpus import FABRIC_COMPLETED, FABRIC_UNSUPPORTED
from nodeagent.nvidia.host import NVML_INTERVAL, Host, HostStep
from nodeagent.system import kernel, processes
from nodeagent.system.stored import state
from nodeagent.system.units import systemd

FABRIC_MANAGER = "nvidia-fabricmanager.service"


def fabric_run() -> str | None:
    """An id that differs for each start of fabric manager and each load of the driver. None while down."""
    if not systemd.unit(FABRIC_MANAGER).active:
        return None
    return f"{kernel.load_id('nvidia')}:{systemd.started_at(FABRIC_MANAGER)}"


def is_of_this_load(occasion: str | None) -> bool:
    """Whether a stored `fabric_run` or `cuda_passed` belongs to the load of the driver that is in use."""
    try:
        return occasion is not None and occasion.startswith(f"{kernel.load_id('nvidia')}:")
    except FileNotFoundError:  # No driver is loaded.
        return False


def frozen() -> Failure | None:
    """The failure of a fabric manager that is stopped for a whole second. A debugger's glance is shorter.

    The kernel is asked, because fabric manager itself answers only through NVIDIA's closed library, whose
    questions are about the partitions of a shared NVSwitch host.
    """
    if not (pid := systemd.get(FABRIC_MANAGER, "MainPID", "u", "Service")):
        return None
    for _ in range(4):
        if not processes.is_frozen(pid):
            return None
        time.sleep(0.25)
    why = f"{FABRIC_MANAGER} is frozen (pid {pid}); let it run again, because a restart needs a GPU reset"
    return Failure(Cause.FABRIC_MANAGER_FAILED, why)


def outage() -> Failure | None:
    """Why fabric manager, which has served this load of the driver, does not serve it now.

    Raises where systemd cannot be asked, which says nothing about the fabric.
    """
    if not is_of_this_load(state.load().fabric_run):
        return None
    if systemd.unit(FABRIC_MANAGER).active:
        return frozen()
    if systemd.is_shutting_down():
        return None
    return Failure(Cause.FABRIC_MANAGER_FAILED, f"{FABRIC_MANAGER} is not running")


@dataclass(frozen=True, kw_only=True)
class FabricTrained(HostStep):
    id: str = "fabric"
    summary: str = "NVLink fabric"
    managed: bool  # On GB200 and GB300, fabric manager runs on the switch trays.
    patience: float
    nvml_seconds: float
    cause = Cause.FABRIC_MANAGER_FAILED
    interval = NVML_INTERVAL
    watches = (FABRIC_MANAGER, EVIDENCE)

    def check(self, host: Host) -> Verdict:
        if self.managed and not systemd.unit(FABRIC_MANAGER).active:
            return Drifted(f"{FABRIC_MANAGER} is not running")
        if self.managed and (failure := frozen()):
            return held(failure)
        gpus = [
            gpu for gpu in host.nvml.survey(self.nvml_seconds).gpus if gpu.fabric_state != FABRIC_UNSUPPORTED
        ]
        if not gpus:
            return Fine("these GPUs do not report a fabric state, so cuInit decides")
        off = [gpu.address for gpu in gpus if gpu.is_off_fabric]
        if 0 < len(off) < len(gpus) and is_of_this_load(state.load().cuda_passed):
            why = f"{', '.join(off)} has left the NVLink fabric, and the other GPUs are on it"
            return held(Failure(Cause.FABRIC_NOT_READY, why, severity="degraded"), poll=10)
        if bad := [gpu for gpu in gpus if gpu.fabric_state == FABRIC_COMPLETED and gpu.fabric_status]:
            why = f"{bad[0].address} ended its training with status {bad[0].fabric_status}"
            raise Failure(Cause.FABRIC_NOT_READY, why)
        if training := [gpu.address for gpu in gpus if gpu.fabric_state != FABRIC_COMPLETED]:
            why = f"after {self.patience:g} s, {len(training)} of {len(gpus)} GPUs have not joined it"
            then = Failure(Cause.FABRIC_NOT_READY, f"{why}: {', '.join(training)}")
            return Waiting("waiting for the fabric to train", patience=self.patience, then=then, poll=0.5)
        return Fine(f"all {len(gpus)} GPUs have joined the fabric")

    def apply(self, host: Host) -> None:
        systemd.start(FABRIC_MANAGER, self.cause, seconds=self.patience)
        host.nvml.forget()


@dataclass(frozen=True, kw_only=True)
class FabricManagerOff(HostStep):
    id: str = "fabric"
    summary: str = "fabric manager off"
    cause = Cause.FABRIC_MANAGER_FAILED
    watches = (FABRIC_MANAGER,)

    def check(self, host: Host) -> Verdict:
        unit = systemd.unit(FABRIC_MANAGER)
        if unit.running and not unit.crashed:
            return Fine("fabric manager runs, and is left alone")
        if unit.crashed or systemd.is_enabled(FABRIC_MANAGER):
            return Drifted("fabric manager is enabled or failed, and has nothing to do here")
        return Fine("fabric manager is off")

    def apply(self, host: Host) -> None:
        systemd.set_enabled(FABRIC_MANAGER, False)
        if systemd.unit(FABRIC_MANAGER).crashed:
            systemd.stop(FABRIC_MANAGER, self.cause)
