"""Whether the PCI bus has all the GPUs that it should."""

from dataclasses import dataclass

from nodeagent.engine.step import Drifted, Fine, Verdict, Waiting
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.events import HARDWARE
from nodeagent.nvidia import cuda
from nodeagent.nvidia.host import Host, HostStep
from nodeagent.system import identity, pci_bus
from nodeagent.system.stored import state


def shortfall(count: int, expected: int | None, promised_by: str) -> str | None:
    """Says that the bus has fewer GPUs than promised. None if it has enough."""
    if count >= (expected or 1):
        return None
    return f"{promised_by} promises {expected or 'some'}, and the PCI bus has {count or 'none'}"


@dataclass(frozen=True, kw_only=True)
class GpusPresent(HostStep):
    id: str = "gpus"
    summary: str = "GPUs on the PCI bus"
    expected: int | None
    promised_by: str
    patience: float
    cause = Cause.FILE_ACCESS_FAILED
    watches = (HARDWARE, pci_bus.DEVICES)
    repairs = False

    def check(self, host: Host) -> Verdict:
        count = len(pci_bus.gpus())
        if why := shortfall(count, self.expected, self.promised_by):
            then = Failure(Cause.GPUS_MISSING, why, severity="degraded" if count else "error")
            # GPUs that are late have had their time before the driver first worked.
            patience = 0 if count and cuda.has_worked() else self.patience
            return Waiting(f"waiting for GPUs: {why}", patience=patience, then=then, poll=0.5)
        if state.load().gpus != state.GpuCount(count, identity.machine()):
            return Drifted(f"noting a count of {count}, to compare later boots with")
        return Fine(f"{count} found")

    def apply(self, host: Host) -> None:
        state.update(gpus=state.GpuCount(len(pci_bus.gpus()), identity.machine()))
