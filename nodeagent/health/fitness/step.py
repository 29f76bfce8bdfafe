"""The step behind the milestone `fit`."""

from dataclasses import dataclass

from nodeagent.config.schema import Health
from nodeagent.engine.step import Fine, Verdict, Waiting, held
from nodeagent.health.fitness import results
from nodeagent.health.fitness.recorder import Recorder
from nodeagent.health.memory import HealthMemory, take_snapshot
from nodeagent.model import events, paths
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.fitness import Result
from nodeagent.model.status import Milestone
from nodeagent.nvidia.host import Host, HostStep

_STALE_SECONDS = 60  # A reading that is older says nothing of the GPUs as they are.


def poll(host: Host, settings: Health) -> list[Result]:
    """Reads the ports, runs the checks on NVML's latest readings, and tells the daemon of any change."""
    recorder = host.memory(Recorder)
    recorder.read_ports(host.nvml, host.clock())
    found = results.of(take_snapshot(host, settings))
    host.memory(HealthMemory).fitness = found
    if recorder.save(found, host.clock()):
        host.tell(events.FITNESS)
    return found


def is_about_to_withhold(host: Host, settings: Health) -> bool:
    """Whether a check that withholds has found something, and is waiting to see if that lasts."""
    poll(host, settings)
    return results.may_soon_withhold(take_snapshot(host, settings))


@dataclass(frozen=True, kw_only=True)
class HardwareFit(HostStep):
    """Only reports. A check that is set to withhold also gives a fault, on which the health step acts."""

    id: str = "fitness"
    summary: str = "hardware fitness"
    milestone: Milestone = "fit"
    settings: Health
    awaits_size: bool = False  # Whether IMDS has yet to say what this machine should have.
    role = "fitness"
    cause = Cause.UNFIT
    watches = (events.FITNESS, events.EVIDENCE, str(paths.SELF_TEST))
    interval = 30
    sums_up = False

    def check(self, host: Host) -> Verdict:
        memory = host.memory(HealthMemory)
        _, read_at = host.nvml.readings
        if not host.nvml.last or host.clock() - read_at > _STALE_SECONDS:
            return Waiting("waiting for a new reading of the GPUs", poll=2)
        found = poll(host, self.settings)
        if errors := [result.describe() for result in found if result.status == "ERROR"]:
            memory.checks_passed = False
            return held(Failure(self.cause, "; ".join(errors), severity="warning"), poll=self.interval)
        if self.awaits_size:
            return Waiting("waiting for IMDS or the key sku to name the VM size", poll=self.interval)
        doubts = [result.describe() for result in found if result.is_unconfirmed]
        if doubts and not memory.checks_passed:  # A node that is fit stays so while a state may yet pass.
            return Waiting(f"taking a second look: {doubts[0]}", poll=self.interval)
        memory.checks_passed = True
        return Fine("no check has failed")
