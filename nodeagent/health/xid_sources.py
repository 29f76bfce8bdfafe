"""Listens to NVML's events where the kernel's log is out of reach."""

from dataclasses import dataclass

from nodeagent.config.schema import Health
from nodeagent.engine.step import Drifted, Fine, Verdict
from nodeagent.model.errors import Cause
from nodeagent.model.status import Milestone
from nodeagent.nvidia.host import Host, HostStep
from nodeagent.nvidia.kernel import follower


@dataclass(frozen=True, kw_only=True)
class NvmlEventsHeard(HostStep):
    id: str = "xid-sources"
    summary: str = "Xid sources"
    milestone: Milestone = "none"
    settings: Health
    cause = Cause.HEALTH_UNKNOWN
    interval = 60
    repairs = False

    def check(self, host: Host) -> Verdict:
        host.kernel_log.seen()  # Only a read shows whether the log is in reach.
        if self.settings.nvml_events == "auto":
            wanted = bool(host.kernel_log.blind)
        else:
            wanted = bool(self.settings.nvml_events)
        if wanted != host.kernel_log.hears_nvml:
            return Drifted(f"{'starting' if wanted else 'ending'} the listener for NVML's events")
        return Fine("NVML's events and the kernel's log" if wanted else "the kernel's log")

    def apply(self, host: Host) -> None:
        if host.kernel_log.hears_nvml:
            follower.stop_listening()
        else:
            host.kernel_log.listen_to_nvml()
