"""What keeps the driver or a GPU from starting, from the kernel's complaints and the machine's state."""

from collections.abc import Collection, Iterator, Sequence

from msgspec import Struct

from nodeagent.model.errors import Cause, Failure
from nodeagent.model.facts import Facts, PciDevice
from nodeagent.model.gpus import Survey
from nodeagent.nvidia.kernel.complaints import Complaint, Complaints


class Obstacle(Struct, frozen=True, rename="camel"):
    """Something in the driver's way. A bundle carries those that were found in the host's files."""

    name: str  # Of its cause.
    message: str
    blocks: bool = True  # False for one that is only worth a warning.
    pci: str | None = None
    evidence: tuple[str, ...] = ()

    @property
    def cause(self) -> Cause:
        return Cause.named(self.name)

    def failure(self) -> Failure:
        return Failure(self.cause, self.message, severity="error" if self.blocks else "warning")


def _obstacle(complaint: Complaint, blocks: bool) -> Obstacle:
    return Obstacle(complaint.rule.cause, complaint.message, blocks, complaint.pci, complaint.evidence)


def _of_device(complaint: Complaint, device: PciDevice | None, survey: Survey | None) -> Obstacle | None:
    """What is left of a complaint about one device, given that device's present state."""
    if survey and survey.has(complaint.pci or ""):
        if not complaint.failed_to_start:
            return None
        why = f"{complaint.message}; that was earlier in this boot, and the GPU answers now"
        return Obstacle(Cause.GPU_SUSPECT.label, why, blocks=False, pci=complaint.pci)
    if not device or not device.driver:
        return _obstacle(complaint, blocks=True)
    if device.driver != "nvidia" or complaint.cause is Cause.GPU_CLAIMED:
        return None  # Who owns the device now says more than the log does.
    # The module has the GPU after all, which answers a failed probe unless NVML lacks the GPU.
    return _obstacle(complaint, blocks=complaint.failed_to_start or survey is not None)


def of_gpus(
    said: Complaints, devices: Sequence[PciDevice], survey: Survey | None, ignored: Collection[str]
) -> Iterator[Obstacle]:
    """The first cause for each GPU or NVSwitch about which the kernel has complained."""
    by_address = {device.address: device for device in devices}
    for complaint in said.first_causes():
        if not complaint.pci or complaint.pci in ignored:
            continue
        if complaint.rule.tolerable and said.loaded and complaint.pci not in by_address:
            yield _obstacle(complaint, blocks=False)
        elif obstacle := _of_device(complaint, by_address.get(complaint.pci), survey):
            yield obstacle


def of_driver(said: Complaints, facts: Facts | None, modules: Collection[str] = ()) -> Iterator[Obstacle]:
    """The complaints that name no GPU. `modules` are those that are loaded now."""
    driver = facts.driver if facts else None
    for complaint in said.first_causes():
        rule = complaint.rule
        if complaint.pci or (rule.stage == "companion" and rule.module in modules):
            continue
        if not (driver and driver.loaded):
            yield _obstacle(complaint, blocks=not (rule.tolerable and said.loaded))
        elif rule.stage == "companion":
            yield _obstacle(complaint, blocks=not rule.tolerable)
        elif rule.stage == "client" and driver.library == driver.loaded.version:
            # The host's libraries are right, so the program has others, as a container image may.
            yield _obstacle(complaint, blocks=False)
        elif rule.stage == "start" and not (facts and facts.gpus):
            yield _obstacle(complaint, blocks=True)


def unserved(gpu: PciDevice, said: Complaints, in_files: Sequence[Obstacle]) -> Obstacle:
    """Why a loaded driver lacks a GPU that no line of the kernel's names, as once the log has wrapped."""
    if found := next((each for each in in_files if each.pci == gpu.address), None):
        return Obstacle(found.name, found.message, pci=gpu.address)
    stage = "start" if gpu.driver else "probe"
    for complaint in said.first_causes():
        if not complaint.pci and complaint.rule.stage == stage:
            why = f"{gpu.address}: {complaint.message}"
            return Obstacle(complaint.rule.cause, why, pci=gpu.address, evidence=complaint.evidence)
    if gpu.driver:
        return Obstacle(Cause.NVML_FAILED.label, f"{gpu.address} is not among NVML's GPUs", pci=gpu.address)
    why = f"{gpu.address} is bound to no driver, although nvidia is loaded"
    return Obstacle(Cause.GPU_PROBE_FAILED.label, why, pci=gpu.address)


def first_for_each_gpu(
    said: Complaints,
    facts: Facts | None,
    survey: Survey | None,
    ignored: Collection[str],
    in_files: Sequence[Obstacle],
) -> list[Obstacle]:
    """For `doctor`: the GPUs that the kernel has complained about, and those that it left unbound."""
    if not facts:
        return list(of_gpus(said, (), None, ignored))
    found = list(of_gpus(said, (*(facts.gpus or ()), *facts.switches), survey, ignored))
    explained = {each.pci for each in found}
    for gpu in facts.gpus or ():
        answers = survey and survey.has(gpu.address)
        if answers or gpu.address in explained or gpu.address in ignored:
            continue
        in_log = any(not each.pci and each.rule.stage == "start" for each in said.first_causes())
        in_sysfs = any(each.pci == gpu.address and each.blocks for each in in_files)
        left_unbound = facts.driver.loaded is not None and gpu.driver is None
        if in_sysfs or left_unbound or (in_log and gpu.driver == "nvidia"):
            found.append(unserved(gpu, said, in_files))
    return found
