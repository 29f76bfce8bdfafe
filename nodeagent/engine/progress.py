"""What the engine knows of one step."""

from dataclasses import dataclass, field
from typing import Any

from nodeagent.engine.step import Seen, Step
from nodeagent.model.errors import Failure, Severity
from nodeagent.model.status import StepState

REPAIRS, REPAIR_WINDOW = 5, 600  # So many repairs in so many seconds are a fault.
STATE_OF: dict[Severity, StepState] = {
    "error": "failed",
    "degraded": "degraded",
    "pending": "warning",
    "warning": "warning",
}


@dataclass(eq=False)
class Progress:
    step: Step[Any]
    state: StepState = "pending"
    message: str = ""
    seen: Seen = field(default_factory=Seen)
    held_by_pause: bool = False  # Whether its last verdict was to wait for the end of a pause.
    seconds: float = 0.0
    due: float = 0.0
    checked: float = 0.0  # When the visit that gave the state began.
    began: float | None = None
    waiting_since: float | None = None
    was_done: bool = False
    drift_expected: bool = False  # Something above it has changed, so its next apply is no repair.
    # These outlive "pending", so that a flapping step above cannot cut the backoff short.
    failure: Failure | None = None
    failures: int = 0
    apply_at: float = 0.0
    evidence: str | None = None
    repairs: list[float] = field(default_factory=list)  # When the latest began.
    repaired: int = 0

    def recurs(self, now: float) -> bool:
        return len(self.repairs) >= REPAIRS and now - self.repairs[-REPAIRS] < REPAIR_WINDOW

    @property
    def error(self) -> Failure | None:
        return self.failure if self.state in STATE_OF.values() else None

    @property
    def has_waited_to_change(self) -> bool:
        """Whether its change was held while the node served. Once that goes ahead, the node may not serve."""
        is_held = (
            self.error is not None and self.error.severity == "pending" and self.waiting_since is not None
        )
        return is_held and not self.step.prepares_change
