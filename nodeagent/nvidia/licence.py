"""The licence of a GRID driver."""

from dataclasses import dataclass

from nodeagent.engine.step import Drifted, Fine, Verdict, Waiting
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.events import EVIDENCE
from nodeagent.nvidia.host import NVML_INTERVAL, Host, HostStep
from nodeagent.system import programs
from nodeagent.system.stored import state
from nodeagent.system.units import systemd

GRIDD = "nvidia-gridd.service"


@dataclass(frozen=True, kw_only=True)
class Licensed(HostStep):
    """An unlicensed vGPU passes every other check, and slows to nothing later."""

    id: str = "licence"
    summary: str = "GRID licence"
    patience: float
    nvml_seconds: float
    cause = Cause.UNLICENSED
    interval = NVML_INTERVAL
    watches = (GRIDD, EVIDENCE)

    def check(self, host: Host) -> Verdict:
        # With no nvidia-gridd, another driver is serving for now, and only NVML's answer counts.
        if programs.find("nvidia-gridd") and not systemd.unit(GRIDD).active:
            return Drifted(f"{GRIDD} is not running")
        gpus = host.nvml.survey(self.nvml_seconds).gpus
        if unlicensed := [gpu.address for gpu in gpus if not gpu.licensed]:
            if state.is_unfinished(GRIDD):
                return Drifted(f"{GRIDD} was started before the device nodes existed")
            then = Failure(self.cause, f"{', '.join(unlicensed)} has no licence")
            return Waiting("waiting for the licence", patience=self.patience, then=then, poll=1)
        return Fine("every GPU is licensed")

    def apply(self, host: Host) -> None:
        systemd.start(GRIDD, self.cause, restart=True)
        state.mark_finished(GRIDD)
        host.nvml.forget()
