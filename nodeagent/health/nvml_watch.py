"""Keeps what is known of the GPUs current, between the surveys that other steps make."""

from dataclasses import dataclass

from nodeagent.config.schema import Health
from nodeagent.engine.step import Fine, Verdict, Waiting
from nodeagent.health import paused
from nodeagent.health.fitness import step as fitness
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.status import Milestone
from nodeagent.nvidia import cuda
from nodeagent.nvidia.host import Host, HostStep
from nodeagent.nvidia.nvml.failures import ProbeBroken
from nodeagent.nvidia.nvml.probe import LOOKS_APART_SECONDS
from nodeagent.system.stored import records

_IN_TROUBLE = "the driver has failed, and is asked again until it answers"


def _may_watch() -> bool:
    """An open session would block the operator's GPU reset in a pause, and the agent's own unload."""
    return cuda.has_worked() and not records.pause()


@dataclass(frozen=True, kw_only=True)
class NvmlWatched(HostStep):
    """Asks NVML about the GPUs, and changes nothing. News of them makes the steps due that judge them."""

    id: str = "nvml-watch"
    summary: str = "NVML watch"
    milestone: Milestone = "none"
    nvml_seconds: float
    settings: Health
    cause = Cause.NVML_FAILED
    interval = 10
    check_seconds = 900  # Each question to the driver has a time limit, and one may wait for a GPU reset.

    def check(self, host: Host) -> Verdict:
        if not _may_watch():
            host.nvml.stop_watching()
            return self._without_session(host)
        host.nvml.keep_current(self.nvml_seconds, _may_watch)
        fitness.poll(host, self.settings)
        if trouble := host.nvml.trouble or host.nvml.cuda_trouble:
            poll = LOOKS_APART_SECONDS if trouble.looks == 1 else self.interval
            return Waiting(_IN_TROUBLE, poll=poll)
        return Fine(f"the GPUs are asked every {self.interval} s")

    def _without_session(self, host: Host) -> Verdict:
        if not (cuda.has_worked() and paused.may_open_gpus()):
            return Fine("idle until the driver works, and while it may be reset in a pause")
        try:
            host.nvml.survey(self.nvml_seconds)
        except ProbeBroken:
            raise
        except Failure:
            return Waiting(_IN_TROUBLE, poll=self.interval)
        fitness.poll(host, self.settings)
        return Fine(f"the GPUs are asked every {self.interval} s, with no session kept open")
