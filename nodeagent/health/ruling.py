"""The one rule for whether pods may have the GPUs. Withholding, the cordon and the reboot signal follow it.

It goes by what is known of the GPUs. Which step has failed, and the agent's own troubles, play no part.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from nodeagent.health.faults import Fault
from nodeagent.model.errors import Cause, Failure


@dataclass(frozen=True)
class Known:
    faults: Sequence[tuple[Fault, Failure]] = ()  # The worst first.
    outages: Sequence[Failure] = ()  # Each affects every GPU, and a second look has confirmed it.
    suspicions: Sequence[Failure] = ()  # Outages that wait for their second look.
    is_complete: bool = True  # False where the agent could not look at everything, or may not.


@dataclass(frozen=True)
class Ruling:
    """Whether pods may have the GPUs.

    If neither `blocking_failure` nor `is_clear` is set, too little is known, and nothing changes.
    """

    blocking_failure: Failure | None = None  # Why new pods may not have the GPUs.
    gpus: frozenset[str] | None = None  # The addresses of the GPUs that are blocked. None is every GPU.
    reboot: bool = False
    is_clear: bool = False


def rule(known: Known) -> Ruling:
    """Decide whether to keep pods from the GPUs, from which ones, and whether to ask for a reboot."""
    barring = [(fault, failure) for fault, failure in known.faults if fault.bars_pods]
    reasons = [failure for _, failure in barring]
    reasons += known.outages
    if not reasons:
        return Ruling(is_clear=known.is_complete and not known.suspicions)
    # A lost GPU fails the device plugin's every allocation, so it cannot be left out by itself.
    has_lost_gpu = any(fault.kind == "lost" for fault, _ in barring)
    addresses = [fault.pci for fault, _ in barring]
    is_for_all = bool(known.outages) or has_lost_gpu or None in addresses
    worst = reasons[0]
    return Ruling(
        blocking_failure=worst,
        gpus=None if is_for_all else frozenset(filter(None, addresses)),
        reboot=any(each.reboot for each in reasons) and worst.cause is not Cause.REPLACE_NODE,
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
