"""Each GPU's entry in the status. No I/O."""

from collections.abc import Collection, Sequence

from nodeagent.engine.progress import Progress
from nodeagent.health.findings import Finding
from nodeagent.model.errors import printable
from nodeagent.model.gpus import Survey, short_address
from nodeagent.model.status import PASSED, Device, DeviceFinding, DeviceState
from nodeagent.plan.plan import Plan


def _finding(finding: Finding) -> DeviceFinding:
    cause = finding.cause
    return {
        "severity": finding.severity,
        "code": cause.code,
        "name": cause.label,
        "message": printable(finding.message),
    }


def _state(address: str, is_on_bus: bool, survey: Survey, offered: Collection[str]) -> DeviceState:
    if not (is_on_bus and survey.has(address)):
        return "lost"
    return "serving" if address in offered else "withheld"


def _offers_are_only_uncounted(progress: Sequence[Progress]) -> bool:
    """Whether the allocator's step merely waits its turn, with no sign that the plugin has stopped."""
    needed = [entry for entry in progress if entry.step.milestone in ("driver", "ready")]
    for entry in needed:
        is_at_work = entry.state == "running" and entry.step.role == "allocator"
        lacks_cuda = entry.step.role == "cuda" and entry.state not in PASSED
        if entry.state in ("failed", "waiting") or is_at_work or lacks_cuda:
            return False
    return all(entry.seen.advertised_gpus is None for entry in needed)


def devices_of(
    plan: Plan | None,
    progress: Sequence[Progress],
    survey: Survey | None,
    findings: Sequence[Finding],
    before: Sequence[Device],
    withheld: Collection[str] | None,
) -> list[Device]:
    """The GPUs in the order of their addresses. There are none until NVML has answered.

    A GPU that is lost cannot tell its UUID, so it keeps the one that it has in `before`. While no step has
    counted the offers, a GPU serves as it did, unless the health step has it in `withheld`. None is all.
    """
    if not plan or not plan.hardware.kinds or not survey:
        return []
    usable = [gpu for gpu in plan.facts.gpus or () if not gpu.reserved]
    on_bus = {short_address(gpu.address) for gpu in usable}
    # A GPU that has left the bus is listed until the operator accepts the smaller count.
    is_short = len(usable) < (plan.hardware.expected or 0)
    uuids = {each["pci"]: each["uuid"] for each in before if is_short or each["pci"] in on_bus}
    uuids |= {gpu.address: gpu.uuid for gpu in survey.gpus}
    ignored = {short_address(address) for address in plan.hardware.ignored}
    offered = {address for entry in progress for address in entry.seen.offered}
    if withheld is not None and _offers_are_only_uncounted(progress):
        offered = {each["pci"] for each in before if each["state"] == "serving"} - set(withheld)
    return [
        {
            "index": index,
            "pci": address,
            "uuid": uuids.get(address),
            "state": _state(address, address in on_bus, survey, offered),
            "findings": [_finding(each) for each in findings if (each.pci or "").endswith(address)],
        }
        for index, address in enumerate(sorted(on_bus | uuids.keys()))
        if address not in ignored
    ]
