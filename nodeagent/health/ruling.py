"""The one rule for whether pods may have the GPUs. Withholding, the cordon and the reboot signal follow it.

It goes by what is known of the GPUs. Which step has failed, and the agent's own troubles, play no part.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from nodeagent.health.faults import Fault
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.gpus import short_address


@dataclass(frozen=True)
class Known:
    faults: Sequence[tuple[Fault, Failure]] = ()  # The worst first.
    outages: Sequence[Failure] = ()  # Each affects every GPU, and a second look has confirmed it.
    suspicions: Sequence[Failure] = ()  # Outages that wait for their second look.
    is_complete: bool = True  # False where the agent could not look at everything, or may not.
    gpu_outages: Mapping[str, Failure] = field(default_factory=dict)  # Confirmed, and each of one GPU.
    on_bus: frozenset[str] = frozenset()  # The addresses of the GPUs that the PCI bus has now.
    suspects: frozenset[str] = frozenset()  # The GPUs with an Xid that no table lists.

    @property
    def gone(self) -> set[str]:
        """The GPUs that have left the PCI bus."""
        on_bus = {short_address(address) for address in self.on_bus}
        return {address for address in self.gpu_outages if short_address(address) not in on_bus}


@dataclass(frozen=True)
class Ruling:
    """Whether pods may have the GPUs.

    If neither `blocking_failure` nor `is_clear` is set, too little is known, and nothing changes.
    """

    blocking_failure: Failure | None = None  # Why new pods may not have the GPUs.
    gpus: frozenset[str] | None = None  # The addresses of the GPUs that are blocked. None is every GPU.
    reboot: bool = False
    is_clear: bool = False
    reasons: Mapping[str, Failure] = field(default_factory=dict)  # The worst of each GPU that has its own.
    is_outage: bool = False  # Whether the driver or the fabric has failed as a whole.
    has_lost_gpu: bool = False
    is_certain: bool = False  # Whether the GPUs that are not blocked are known to be sound.
    suspects: frozenset[str] = frozenset()  # They are not blocked, but the device plugin withdraws them.


def _gpus_of(fault: Fault, known: Known) -> set[str]:
    """The GPUs that a fault belongs to. There are none for a fault of the node, or of an NVSwitch."""
    if fault.kind == "lost":
        # NVML goes on counting a GPU that has left the bus, and cannot tell its address.
        return {fault.pci} if fault.pci else known.gone
    lost = {each.pci for each, _ in known.faults if each.kind == "lost" and each.pci}
    gpus = {short_address(address) for address in known.on_bus | known.gone | lost}
    return {fault.pci} if fault.pci and short_address(fault.pci) in gpus else set()


def _bars_pods(fault: Fault, known: Known) -> bool:
    """A failed check of a GPU that is no longer there says nothing about the others."""
    is_of_absent_gpu = fault.kind == "unfit" and fault.pci and not _gpus_of(fault, known)
    return fault.bars_pods and not is_of_absent_gpu


def rule(known: Known) -> Ruling:
    """Decide whether to keep pods from the GPUs, from which ones, and whether to ask for a reboot."""
    barring = [(fault, failure) for fault, failure in known.faults if _bars_pods(fault, known)]
    failures = [failure for _, failure in barring]
    failures += [*known.outages, *known.gpu_outages.values()]
    is_certain = known.is_complete and not known.suspicions
    if not failures:
        return Ruling(is_clear=is_certain, is_certain=is_certain, suspects=known.suspects)
    reasons: dict[str, Failure] = {}
    is_for_all = bool(known.outages)
    for fault, failure in barring:
        addresses = _gpus_of(fault, known)
        if not addresses:
            is_for_all = True
        for address in addresses:
            reasons.setdefault(address, failure)
    reasons = dict(known.gpu_outages) | reasons
    worst = failures[0]
    return Ruling(
        blocking_failure=worst,
        gpus=None if is_for_all else frozenset(reasons),
        reboot=any(each.reboot for each in failures) and worst.cause is not Cause.REPLACE_NODE,
        reasons=reasons,
        is_outage=bool(known.outages),
        has_lost_gpu=any(fault.kind == "lost" for fault, _ in barring) or bool(known.gone),
        is_certain=is_certain,
        suspects=known.suspects,
    )


class SecondLook:
    """Tells a state that lasts from one that passes."""

    def __init__(self) -> None:
        self._first_seen: dict[str, float] = {}

    def forget(self) -> None:
        self._first_seen.clear()

    def confirms(self, subject: str, is_wrong: bool, looked_at: float, seconds: float) -> bool:
        """Takes note of a look. Returns whether all looks for `seconds` have found `subject` wrong."""
        if not is_wrong:
            self._first_seen.pop(subject, None)
            return False
        first_seen = self._first_seen.setdefault(subject, looked_at)
        return looked_at - first_seen >= seconds
