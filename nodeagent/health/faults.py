"""Faults of the hardware: which there are, and what to do about them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from msgspec import Struct

from nodeagent.config.schema import Health
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.gpus import Gpu, Survey
from nodeagent.nvidia.kernel.xids import (
    DRAIN_PEERS,
    PASSING_RECOVERY,
    Event,
    Sighting,
    action_of,
    recovery_in,
)

Kind = Literal["replace", "lost", "reset", "drain", "fabric", "inforom"]
# The worst first.
_CAUSES: dict[Kind, Cause] = {
    "replace": Cause.REPLACE_NODE,
    "lost": Cause.GPU_LOST,
    "reset": Cause.GPU_NEEDS_RESET,
    "drain": Cause.GPU_NEEDS_DRAIN,
    "fabric": Cause.FABRIC_RESTARTED,
    "inforom": Cause.CORRUPT_INFOROM,
}
_RECOVERY_XID = 154  # It announces each change of a GPU's recovery action.
_OF_ACTION: dict[str, Kind] = {"replace": "replace", "lost": "lost", "reset": "reset"}
_RECOVERY = {1: "a GPU reset", 2: "a reboot", 3: "a drain of peer traffic", 4: "a drain and a reset"}
_RECOVERY |= {6: "a bus reset", 7: "a reboot"}
# Names of faults. The ledger stores them, so they cannot change.
_RECOVERY_ACTION, _MEMORY_REPAIR, _LOST_IN_NVML = "recovery action", "memory repair", "NVML"
# The evidence with which version 0.1.0 stored recovery actions 3 and 5.
_PASSING_IN_FIRST_RELEASE = (
    "the driver asks for a drain of peer traffic",
    "the driver asks for a recovery of its IMEX domain",
)


class Fault(Struct, frozen=True, rename="camel"):
    kind: Kind
    name: str  # With `pci`, it tells one fault from another.
    pci: str | None
    evidence: str
    xid: int | None = None
    boot_id: str = ""
    at: float = 0

    @property
    def spoils_gpu(self) -> bool:
        """Whether the GPU itself is at fault, so that this counts towards replacing the node."""
        return self.kind not in ("fabric", "inforom")

    @property
    def bars_pods(self) -> bool:
        return self.kind != "inforom"  # Such a GPU has lost its records, and goes on computing.


def _asks_for(recovery: int) -> str:
    return f"the driver asks for {_RECOVERY.get(recovery, 'a reset')}"


def lasts(fault: Fault) -> bool:
    """Whether a fault stands until a reset, and so belongs in the ledger.

    The driver ends recovery actions 3 and 5 by itself. An earlier release noted them as resets, with nothing
    but their evidence to tell them by.
    """
    if fault.name == _RECOVERY_ACTION:
        return fault.evidence not in _PASSING_IN_FIRST_RELEASE
    if fault.name == f"Xid {_RECOVERY_XID}":
        return recovery_in(fault.evidence) not in PASSING_RECOVERY
    return fault.kind != "drain"


def without_superseded(seen: Mapping[Event, Sighting]) -> dict[Event, Sighting]:
    """Leaves out each call for a reset, by Xid 154, that the driver has taken back since."""

    def is_taken_back(event: Event) -> bool:
        later = seen.get(Event("xid", event.pci, _RECOVERY_XID, fatal=False))
        is_call = event == Event("xid", event.pci, _RECOVERY_XID, fatal=True)
        return is_call and later is not None and later.position > seen[event].position

    return {event: each for event, each in seen.items() if not is_taken_back(event)}


def has_ended(fault: Fault, survey: Survey | None, seen: Mapping[Event, Sighting]) -> bool:
    """Whether the driver itself says that a noted fault is over. Its silence does not count."""
    if fault.name == f"Xid {_RECOVERY_XID}":
        call = Event("xid", fault.pci, _RECOVERY_XID, fatal=True)
        return call in seen and call not in without_superseded(seen)
    if not survey:
        return False
    gpu = next((each for each in survey.gpus if fault.pci and each.address == fault.pci[-12:]), None)
    if fault.name == _LOST_IN_NVML:
        return gpu is not None if fault.pci else not survey.lost
    if gpu and fault.name == _MEMORY_REPAIR:
        return gpu.wear.repair_pending is False
    if gpu and fault.name == _RECOVERY_ACTION:
        return gpu.wear.recovery in (0, *PASSING_RECOVERY)
    return False


def has_multicast(survey: Survey | None) -> bool:
    """Whether the GPUs use NVLink multicast, which a restart of fabric manager breaks. A100 does not."""
    return survey is not None and any(gpu.fabric_state for gpu in survey.gpus)


def in_log(seen: Mapping[Event, Sighting], settings: Health, after: int = -1) -> list[Fault]:
    return [
        Fault(
            action,
            f"{'SXid' if event.kind == 'sxid' else 'Xid'} {event.number}",
            event.pci,
            each.text,
            event.number,
        )
        for event, each in without_superseded(seen).items()
        if each.position > after and (action := _OF_ACTION.get(action_of(event, settings)))
    ]


def _of_gpu(gpu: Gpu) -> list[Fault]:
    wear, recovery = gpu.wear, gpu.wear.recovery or 0
    signs: list[tuple[object, Kind, str, str]] = [
        (wear.remap_failed, "replace", "row remapping", "a row of its memory could not be remapped"),
        (wear.repair_pending, "reset", _MEMORY_REPAIR, "a row remap or page retirement is pending"),
        (recovery not in (0, *PASSING_RECOVERY), "reset", _RECOVERY_ACTION, _asks_for(recovery)),
        (wear.recovery == DRAIN_PEERS, "drain", "peer traffic", _asks_for(DRAIN_PEERS)),
        (wear.inforom_corrupt, "inforom", "InfoROM", "its checksum is wrong"),
    ]
    return [Fault(kind, name, gpu.address, text) for present, kind, name, text in signs if present]


def in_survey(survey: Survey, addresses: Iterable[str]) -> list[Fault]:
    """A GPU that is lost cannot tell its address, so it is the one on the bus that does not answer."""
    answering = {gpu.address for gpu in survey.gpus}
    silent: list[str | None] = [each for each in addresses if each[-12:] not in answering]
    lost = [Fault("lost", _LOST_IN_NVML, pci, survey.lost[0]) for pci in silent or [None] if survey.lost]
    return lost + [fault for gpu in survey.gpus for fault in _of_gpu(gpu)]


def doubts(seen: Mapping[Event, Sighting], survey: Survey | None, settings: Health) -> list[Fault]:
    """What is worth a look, and no reason to take a GPU away."""
    found = [
        Fault("reset", f"Xid {event.number}", event.pci, each.text, event.number)
        for event, each in seen.items()
        if action_of(event, settings) == "warn"
    ]
    return found + [
        Fault("reset", "ECC", gpu.address, f"{count} uncorrectable errors since the driver was loaded")
        for gpu in (survey.gpus if survey else ())
        if (count := gpu.wear.uncorrected)
    ]


def words(fault: Fault) -> str:
    return ": ".join(filter(None, (fault.pci, fault.name, fault.evidence)))


def _overridden(fault: Fault, settings: Health) -> bool:
    rules = settings.sxids if fault.name.startswith("SXid") else settings.xids
    return any(fault.xid in rule.numbers and rule.action not in ("reset", "replace") for rule in rules)


def verdicts(
    standing: Sequence[Fault], earlier: Sequence[Fault], settings: Health
) -> list[tuple[Fault, Failure]]:
    """The worst first. `earlier` are those of recent boots."""
    found, earlier = [], [each for each in earlier if not _overridden(each, settings)]
    for fault in (each for each in standing if not _overridden(each, settings)):
        kind, why = fault.kind, words(fault)
        boots = {each.boot_id for each in earlier if each.pci == fault.pci and each.spoils_gpu}
        if fault.spoils_gpu and kind != "drain" and len(boots) >= settings.replace_after_reboots:
            kind, why = "replace", f"{why}; it has had a fault in {len(boots) + 1} boots"
        reboot = kind not in ("replace", "drain", "inforom")
        found.append((fault, Failure(_CAUSES[kind], why, severity="degraded", reboot=reboot)))
    return sorted(found, key=lambda pair: list(_CAUSES.values()).index(pair[1].cause))
