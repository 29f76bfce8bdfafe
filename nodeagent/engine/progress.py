"""What the engine knows of one step."""

from dataclasses import dataclass, field
from typing import Any

from nodeagent.engine.step import Seen, Step
from nodeagent.model.errors import Failure, Severity
from nodeagent.model.status import StepState

# REPAIRS repairs of one step within REPAIR_WINDOW seconds are a fault.
REPAIRS = 5
REPAIR_WINDOW = 600

STATE_OF: dict[Severity, StepState] = {
    "error": "failed",
    "degraded": "degraded",
    "pending": "warning",
    "warning": "warning",
}


@dataclass(eq=False)
class Progress:
    """One step's state and history. All moments are on the engine's monotonic clock."""

    step: Step[Any]
    state: StepState = "pending"
    message: str = ""
    seen: Seen = field(default_factory=Seen)
    instance: int | None = None  # Of its last good verdict.
    held_by_pause: bool = False  # Whether its last verdict was to wait for the end of a pause.
    seconds: float = 0.0  # How long it took to reach the state.
    due: float = 0.0  # When it is checked next. 0 is at once.
    doubted_at: float = float("inf")  # When the first event since its last check came.
    checked: float = 0.0  # When the visit that gave the state began.
    began: float | None = None
    waiting_since: float | None = None
    was_done: bool = False
    drift_expected: bool = False  # Something above it has changed, so its next apply is no repair.
    # These outlive "pending", so that a flapping step above cannot cut the backoff short.
    failure: Failure | None = None
    failures: int = 0  # Failed applies in a row.
    apply_at: float = 0.0  # When the backoff ends.
    evidence: str | None = None  # The drift seen during the backoff. Another drift ends the backoff early.
    repairs: list[float] = field(default_factory=list)  # When the latest repairs began.
    repaired: int = 0  # How many repairs there have been in all.

    @property
    def error(self) -> Failure | None:
        """The failure that the step reports now. `failure` also remembers one while the step is pending."""
        return self.failure if self.state in STATE_OF.values() else None

    @property
    def has_waited_to_change(self) -> bool:
        """Whether its change was held while the node served. Once that goes ahead, the node may not serve."""
        change_is_pending = self.error is not None and self.error.severity == "pending"
        is_waiting = self.waiting_since is not None
        return change_is_pending and is_waiting and not self.step.prepares_change

    def is_repaired_too_often(self, now: float) -> bool:
        """Whether the step has been repaired so often of late that this is a fault."""
        return len(self.repairs) >= REPAIRS and now - self.repairs[-REPAIRS] < REPAIR_WINDOW

    def count_repair(self, now: float) -> None:
        self.repairs = [*self.repairs[-REPAIRS:], now]
        self.repaired += 1

    def expect_drift(self) -> None:
        """Makes the step due at once, and keeps its next apply from counting as a repair."""
        self.drift_expected = True
        self.due = 0

    def return_to_pending(self) -> None:
        """Drops the step's verdict, because a step above it has not passed."""
        self.state = "pending"
        self.message = ""
        self.seen = Seen()
        self.began = None
        self.waiting_since = None
        self.expect_drift()
