"""What machine this is, and whether all of it is there."""

import json
from dataclasses import dataclass

from nodeagent.azure import imds
from nodeagent.engine.step import Drifted, Fine, Verdict, Waiting
from nodeagent.model import paths
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.facts import switched_on
from nodeagent.nvidia.host import HARDWARE, Host, HostStep
from nodeagent.plan import inventory
from nodeagent.system import files
from nodeagent.system.stored import state


@dataclass(frozen=True, kw_only=True)
class SizeKnown(HostStep):
    """Asked once for each boot, because a VM can be resized."""

    endpoint: str
    optional: bool
    cause = Cause.IMDS_FAILED

    def check(self, host: Host) -> Verdict:
        size = state.load().size
        if size and size.boot_id == inventory.boot_id():
            return Fine(f"IMDS says {size.name}")
        return Drifted("asking IMDS for the VM size")

    def apply(self, host: Host) -> None:
        try:
            instance = imds.ask(self.endpoint, seconds=2 if self.optional else 10)
        except Failure as failure:
            if self.optional:
                failure.severity = "warning"
            raise
        files.write(paths.TAGS, json.dumps(instance.tags), 0o600)
        machine = inventory.machine(gpus=inventory.pci_gpus())
        state.update(size=state.Size(instance.size, inventory.boot_id(), machine, switched_on(instance.tags)))


def shortfall(count: int, expected: int | None, promised_by: str) -> str | None:
    if count >= (expected or 1):
        return None
    return f"{promised_by} promises {expected or 'some'}, and the PCI bus has {count or 'none'}"


@dataclass(frozen=True, kw_only=True)
class GpusPresent(HostStep):
    expected: int | None
    promised_by: str
    patience: float
    cause = Cause.FILE_ACCESS_FAILED
    watches = (HARDWARE, inventory.PCI)
    repairs = False

    def check(self, host: Host) -> Verdict:
        count = len(inventory.pci_gpus())
        if why := shortfall(count, self.expected, self.promised_by):
            then = Failure(Cause.GPUS_MISSING, why, severity="degraded" if count else "error")
            return Waiting(f"waiting for GPUs: {why}", patience=self.patience, then=then, poll=0.5)
        if state.load().gpus != state.GpuCount(count, inventory.machine()):
            return Drifted(f"noting a count of {count}, to compare later boots with")
        return Fine(f"{count} found")

    def apply(self, host: Host) -> None:
        state.update(gpus=state.GpuCount(len(inventory.pci_gpus()), inventory.machine()))
