"""An OS that installs or loads a driver by itself at boot, as Flatcar and EKS's NVIDIA images do."""

from dataclasses import dataclass

from nodeagent.engine.step import Fine, Verdict, Waiting, held
from nodeagent.model.errors import Cause, Failure, Severity
from nodeagent.model.facts import KernelModule
from nodeagent.nvidia.driver.driverfiles import find_driver
from nodeagent.nvidia.host import Host, HostStep
from nodeagent.system.units import systemd

# The gate opens on the failure that follows, which frees an installer that was itself waiting for kubelet.
_QUEUED_SECONDS = 300
_RUNNING_SECONDS = 1800  # Flatcar downloads a toolchain and compiles the module.


@dataclass(frozen=True, kw_only=True)
class OsInstallerDone(HostStep):
    """Holds every other step until the OS's installer has ended, and never installs a driver beside it."""

    id: str = "os-installer"
    summary: str = "the OS's own installer"
    units: tuple[str, ...]
    planned_for: KernelModule | None  # The driver that was there when the plan was made.
    agent_installs: bool  # Whether the plan has a driver of the agent's, and does not adopt one.
    is_installed: bool  # Whether a driver that can serve is there already.
    cause = Cause.OS_INSTALLS_DRIVER

    def _waiting(self, message: str, patience: float) -> Waiting:
        then = Failure(self.cause, f"{message} after {patience / 60:g} minutes")
        return Waiting(f"waiting, because {message}", patience=patience, then=then)

    def check(self, host: Host) -> Verdict:
        units = [systemd.unit(name) for name in self.units]
        if running := [unit.name for unit in units if unit.state == "activating"]:
            return self._waiting(f"the OS's {running[0]} has not finished", _RUNNING_SECONDS)
        if queued := [unit.name for unit in units if unit.has_job]:
            return self._waiting(f"the OS's {queued[0]} has not started", _QUEUED_SECONDS)
        if find_driver().usable != self.planned_for:
            return Waiting("waiting for a plan for the driver that is there now")
        if self.agent_installs:
            severity: Severity = "warning" if self.is_installed else "error"
            why = (
                f"{units[0].name} installs the OS's driver at each boot, which would collide with the agent's"
            )
            return held(Failure(self.cause, why, severity=severity), poll=30)
        if failed := [unit.name for unit in units if unit.crashed]:
            severity = "warning" if self.planned_for else "error"
            return held(Failure(self.cause, systemd.exit_summary(failed[0]), severity=severity), poll=30)
        return Fine(f"{', '.join(self.units)} has no more to do")
