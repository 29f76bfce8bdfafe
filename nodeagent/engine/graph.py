"""Decides which steps to visit and when, and keeps what came of each visit. Used from one thread."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

from nodeagent.engine.attempt import attempt
from nodeagent.engine.retry import pause_after
from nodeagent.engine.step import Drifted, Step, Verdict, Waiting
from nodeagent.errors import Cause, Failure, printable
from nodeagent.log import log, log_failure
from nodeagent.status import PASSED, StepState

_FAILED_POLL = 10.0
# So many repairs in the window are a fault. Further ones then keep a distance.
_REPAIRS, _REPAIR_WINDOW, _REPAIR_DISTANCE = 5, 600, 30
_STATE_OF: dict[str, StepState] = {"error": "failed", "degraded": "degraded", "warning": "warning"}


@dataclass(eq=False)
class Progress:
    step: Step[Any]
    state: StepState = "pending"
    message: str = ""
    seen: Mapping[str, int | str] = field(default_factory=dict)
    seconds: float = 0.0
    due: float = 0.0
    checked: float = 0.0  # When the visit that gave the state began.
    began: float | None = None
    waiting_since: float | None = None
    was_done: bool = False
    # These outlive "pending", so that a flapping step above cannot cut the backoff short.
    failure: Failure | None = None
    failures: int = 0
    apply_at: float = 0.0
    evidence: str | None = None
    repairs: list[float] = field(default_factory=list)  # When the latest began.
    repaired: int = 0

    def recurs(self, now: float) -> bool:
        return len(self.repairs) >= _REPAIRS and now - self.repairs[-_REPAIRS] < _REPAIR_WINDOW

    @property
    def error(self) -> Failure | None:
        return self.failure if self.state in _STATE_OF.values() else None


class Engine:
    def __init__(self, host: object, wake: Callable[[], None], clock: Callable[[], float] = time.monotonic):
        self.progress: dict[str, Progress] = {}
        self.paused = False  # Steps are checked, and none is applied.
        self._host = host
        self._wake = wake
        self._clock = clock
        self._started_over = 0.0
        self._visiting: dict[str, float] = {}
        self._news: SimpleQueue[tuple[Progress, str | Verdict | Failure]] = SimpleQueue()

    def follow(self, steps: Sequence[Step[Any]]) -> None:
        """Takes up a plan, in which each step comes after those that it names."""
        kept = {entry.step.id: entry for entry in self.progress.values() if entry.step in steps}
        self.progress = {step.id: kept.get(step.id) or Progress(step) for step in steps}

    def doubt(self, event: str) -> None:
        for entry in self.progress.values():
            if event in entry.step.watches:
                entry.due = 0

    def start_over(self) -> None:
        """Checks everything now, and gives each failed step a new try."""
        self._started_over = self._clock()
        for entry in self.progress.values():
            entry.due = entry.apply_at = entry.failures = 0
            entry.repairs = []
            if entry.state == "failed":
                entry.waiting_since = None
            if entry.state in ("failed", "degraded"):
                entry.state, entry.failure = "pending", None

    def checked_since(self, moment: float) -> bool:
        return all(
            entry.checked >= moment
            for entry in self.progress.values()
            if entry.state == "done" and entry.step.milestone != "none"
        )

    def collect(self) -> bool:
        """Takes in what the visits have reported. Returns whether the plan's facts may be stale."""
        changed = False
        while not self._news.empty():
            entry, news = self._news.get()
            before = entry.state
            if not isinstance(news, str):
                entry.checked = self._visiting.pop(entry.step.id)
                outdated = isinstance(news, Failure | Waiting) and entry.checked < self._started_over
                if self._is_current(entry) and not outdated:
                    self._conclude(entry, news)
            elif not entry.error:  # A failure stands until a new try has succeeded.
                entry.state, entry.message, entry.seen = "running", printable(news), {}
                entry.began = entry.began or self._clock()
            changed |= entry.state != before and (before, entry.state) != ("pending", "done")
        return changed

    def advance(self) -> float:
        """Starts the visits that are due. Returns when the next one is."""
        now, next_due = self._clock(), float("inf")
        passed: set[str] = set()
        settled: set[str] = set()  # Passed, and not being looked at again right now.
        for name, entry in self.progress.items():
            if not passed.issuperset(entry.step.after):
                entry.state, entry.message, entry.seen, entry.due = "pending", "", {}, 0
                entry.began = entry.waiting_since = None
                continue
            free = settled.issuperset(entry.step.after)
            if free and name not in self._visiting:
                if entry.due <= now:
                    self._visit(entry)
                next_due = min(next_due, entry.due)
            if entry.state in PASSED:
                passed.add(name)
                if free and (name not in self._visiting or entry.state == "warning"):
                    settled.add(name)
        return next_due

    def _is_current(self, entry: Progress) -> bool:
        return self.progress.get(entry.step.id) is entry

    def _visit(self, entry: Progress) -> None:
        now = self._visiting[entry.step.id] = self._clock()
        entry.due = float("inf")
        if entry.state == "pending":
            entry.began = now
        evidence, backing_off = entry.evidence, entry.failure is not None and now < entry.apply_at

        resting = entry.recurs(now) and now < entry.repairs[-1] + _REPAIR_DISTANCE
        healthy = not entry.failure or entry.failure.cause is Cause.REPAIR_RECURS
        repairing = entry.step.repairs and entry.was_done and healthy

        def may_apply(verdict: Drifted) -> bool:
            if self.paused or resting or (backing_off and evidence in (None, verdict.message)):
                return False
            if repairing and now not in entry.repairs:
                entry.repairs, entry.repaired = [*entry.repairs[-_REPAIRS:], now], entry.repaired + 1
                log.warning(f"repairing: {verdict.message}")
            return True

        def tell(news: str | Verdict | Failure) -> None:
            self._news.put((entry, news))
            self._wake()

        def work() -> None:
            tell(attempt(entry.step, self._host, may_apply, lambda: self._is_current(entry), tell))

        threading.Thread(target=work, name=entry.step.id, daemon=True).start()

    def _conclude(self, entry: Progress, result: Verdict | Failure) -> None:
        now, step = self._clock(), entry.step
        entry.seen = result.seen if isinstance(result, Verdict) else {}
        entry.waiting_since = (entry.waiting_since or now) if isinstance(result, Waiting) else None
        if isinstance(result, Failure):
            entry.failures += 1
            entry.apply_at, entry.evidence = now + pause_after(entry.failures, step.backoff), None
            self._fail(entry, result)
            pause = min(_FAILED_POLL, entry.apply_at - now)
        elif isinstance(result, Drifted) and self.paused:
            self._enter(entry, "waiting", f"paused: {result.message}")
            pause = _FAILED_POLL
        elif not isinstance(result, Waiting) and entry.recurs(now):
            broken = isinstance(result, Drifted)
            why = f"{step.summary} was repaired {_REPAIRS} times in {_REPAIR_WINDOW // 60} minutes"
            why += f"; {result.message}" * broken
            self._fail(entry, Failure(Cause.REPAIR_RECURS, why, severity="error" if broken else "degraded"))
            pause = min(step.interval, _FAILED_POLL)
        elif isinstance(result, Drifted):
            entry.evidence = result.message
            if entry.failure:
                self._fail(entry, entry.failure)
            pause = min(_FAILED_POLL, entry.apply_at - now)
        elif isinstance(result, Waiting):
            pause = self._wait(entry, result, now - (entry.waiting_since or now))
        else:
            if entry.state == "degraded":
                self._forget_below(entry)
            self._enter(entry, "done", result.message)
            entry.failure, entry.failures, entry.was_done = None, 0, True
            pause = step.interval - now % step.interval  # Steps that come due together share one survey.
        entry.due = min(entry.due, now + pause)  # An event during the visit has already made it due.

    def _forget_below(self, parent: Progress) -> None:
        """The steps below it went on without what it has now brought."""
        for entry in self.progress.values():
            if parent.step.id in entry.step.after:
                entry.state, entry.due = "pending", 0

    def _wait(self, entry: Progress, verdict: Waiting, waited: float) -> float:
        then = verdict.then
        # Patience is for things that are yet to arrive. One that was there and is gone is a loss now.
        if then and (waited >= verdict.patience or (entry.was_done and then.severity == "degraded")):
            if entry.step.milestone == "none":
                then.severity = "warning"
            self._fail(entry, then)
            return max(verdict.poll, 2.0)
        self._enter(entry, "waiting", verdict.message)
        return verdict.poll

    def _enter(self, entry: Progress, state: StepState, message: str) -> None:
        message = printable(message)
        if state != entry.state:
            entry.began = entry.began or self._clock()
            entry.seconds = self._clock() - entry.began
        if (state, message) != (entry.state, entry.message):
            took = f" ({entry.seconds:.1f} s)" if state == "done" != entry.state else ""
            log.info(message + took, step=entry.step.id)
        entry.state, entry.message = state, message
        if state == "done":
            entry.began = None

    def _fail(self, entry: Progress, failure: Failure) -> None:
        if not entry.error or (entry.error.cause, entry.message) != (failure.cause, failure.message):
            log_failure(failure, step=entry.step.id)
            entry.seconds = self._clock() - (entry.began or self._clock())
        entry.state, entry.message, entry.failure = _STATE_OF[failure.severity], failure.message, failure
        entry.began = None
