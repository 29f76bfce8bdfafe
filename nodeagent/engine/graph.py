"""Decides which steps to visit and when, and keeps what came of each visit. Used from one thread."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

from nodeagent.engine.attempt import attempt, lower_if_optional
from nodeagent.engine.progress import REPAIR_WINDOW, REPAIRS, STATE_OF, Progress
from nodeagent.engine.retry import pause_after
from nodeagent.engine.step import Drifted, Fine, Seen, Step, Verdict, Waiting
from nodeagent.model.errors import Cause, Failure, printable
from nodeagent.model.log import log, log_failure
from nodeagent.model.status import PASSED, PAUSED_PREFIX, StepState

_FAILED_POLL = 10.0
_REPAIR_DISTANCE = 30  # Between the repairs of a step that has needed too many.
_DROPPED_POLL = 0.5
Spawn = Callable[[str, Callable[[], None]], None]


def in_thread(name: str, work: Callable[[], None]) -> None:
    threading.Thread(target=work, name=name, daemon=True).start()


@dataclass(eq=False)
class _Visit:
    entry: Progress
    began: float
    drift_expected: bool
    applying: bool = False  # From the first apply to the end of the visit.
    behind: str | None = None  # The summary of a dropped step that kept it from applying.


class Engine:
    def __init__(
        self,
        host: object,
        wake: Callable[[], None],
        clock: Callable[[], float] = time.monotonic,
        spawn: Spawn = in_thread,
    ):
        self.progress: dict[str, Progress] = {}
        self.paused = False  # Steps are checked, and none is applied.
        self._host = host
        self._wake = wake
        self._clock = clock
        self._spawn = spawn
        self._started_over = 0.0
        self._visits: dict[str, _Visit] = {}
        self._permission = threading.Lock()  # Held by a visit from its question to its note that it applies.
        self._news: SimpleQueue[tuple[_Visit, str | Verdict | Failure]] = SimpleQueue()

    def follow(self, steps: Sequence[Step[Any]]) -> None:
        """Takes up a plan, in which each step comes after those that it names."""
        kept = {entry.step.id: entry for entry in self.progress.values() if entry.step in steps}
        with self._permission:
            before = self.progress
            self.progress = {step.id: kept.get(step.id) or Progress(step) for step in steps}
        for name, entry in self.progress.items():
            # New settings change nothing on the node, so a good verdict holds until its next check.
            if name not in kept and (old := before.get(name)) and old.state == "done":
                entry.state, entry.message, entry.seen = "done", old.message, old.seen
                entry.seconds, entry.checked = old.seconds, old.checked
                self._expect_drift_below(entry)

    def applying(self) -> list[str]:
        """The summaries of the steps that are changing the node, those of an earlier plan included."""
        with self._permission:
            return [visit.entry.step.summary for visit in self._visits.values() if visit.applying]

    def mark_due(self, event: str) -> None:
        for entry in self.progress.values():
            if event in entry.step.watched:
                entry.due = 0

    def start_over(self) -> None:
        """Checks everything now, and gives each failed step a new try."""
        self._started_over = self._clock()
        for entry in self.progress.values():
            entry.due = entry.apply_at = entry.failures = 0
            entry.repairs, entry.drift_expected = [], True
            if entry.state == "failed":
                entry.waiting_since = None
            if entry.error and entry.error.severity != "warning":
                entry.state, entry.failure = "pending", None

    def checked_since(self, moment: float) -> bool:
        """Whether every good verdict is as new as that, and no change can still come to light."""
        for entry in self.progress.values():
            step = entry.step
            if entry.state == "pending" and step.prepares_change:
                return False
            is_awaited = step.milestone != "none" or step.prepares_change
            if entry.state == "done" and is_awaited and entry.checked < moment:
                return False
        return True

    def collect(self) -> bool:
        """Takes in what the visits have reported. Returns whether the plan's facts may be stale."""
        changed = False
        while not self._news.empty():
            visit, news = self._news.get()
            entry = visit.entry
            before = entry.state
            if not isinstance(news, str):
                self._end(visit, news)
            elif not entry.error or entry.has_waited_to_change:  # A failure stands until a try has succeeded.
                entry.state, entry.message, entry.seen = "running", printable(news), Seen()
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
                entry.state, entry.message, entry.seen, entry.due = "pending", "", Seen(), 0
                entry.began = entry.waiting_since = None
                entry.drift_expected = True
                continue
            free = settled.issuperset(entry.step.after)
            if free and name not in self._visits:
                if entry.due <= now:
                    self._visit(entry)
                next_due = min(next_due, entry.due)
            if visit := self._visits.get(name):
                next_due = min(next_due, self._mind_deadline(visit, now))
            if entry.state in PASSED:
                passed.add(name)
                if free and (name not in self._visits or (entry.error and entry.error.severity == "warning")):
                    settled.add(name)
        return next_due

    def _is_current(self, entry: Progress) -> bool:
        return self.progress.get(entry.step.id) is entry

    def _mind_deadline(self, visit: _Visit, now: float) -> float:
        """Voids a good verdict whose next check does not end. Returns when to look again."""
        entry, step = visit.entry, visit.entry.step
        vouches = entry.state in ("done", "warning") or (entry.state == "pending" and entry.was_done)
        if visit.applying or not vouches or not self._is_current(entry):
            return float("inf")
        if now < (deadline := visit.began + step.check_seconds):
            return deadline
        why = f"the check of {step.summary} has not ended after {step.check_seconds:g} s"
        self._fail(entry, Failure(Cause.CHECK_OVERDUE, why, severity="degraded"))
        return float("inf")

    def _visit(self, entry: Progress) -> None:
        now, step = self._clock(), entry.step
        visit = _Visit(entry, now, entry.drift_expected)
        with self._permission:
            self._visits[step.id] = visit
        entry.due, entry.drift_expected = float("inf"), False
        if entry.state == "pending":
            entry.began = now
        evidence, backing_off = entry.evidence, entry.failure is not None and now < entry.apply_at

        resting = entry.recurs(now) and now < entry.repairs[-1] + _REPAIR_DISTANCE
        healthy = not entry.failure or entry.failure.cause is Cause.REPAIR_RECURS
        repairing = step.repairs and entry.was_done and healthy and not visit.drift_expected

        def may_apply(verdict: Drifted) -> bool:
            if resting or (backing_off and evidence in (None, verdict.message)):
                return False
            is_first = not visit.applying
            if not self._permit(visit):
                return False
            if is_first and repairing and verdict.repair:
                entry.repairs, entry.repaired = [*entry.repairs[-REPAIRS:], now], entry.repaired + 1
                log.warning(f"repairing: {verdict.message}")
            return True

        def tell(news: str | Verdict | Failure) -> None:
            self._news.put((visit, news))
            self._wake()

        def work() -> None:
            tell(attempt(step, self._host, may_apply, lambda: self._is_current(entry), tell))

        self._spawn(step.id, work)

    def _permit(self, visit: _Visit) -> bool:
        """Called from the visit's thread, just before it applies."""
        with self._permission:
            if self.paused or not self._is_current(visit.entry):
                return False
            for other in self._visits.values():
                if other.applying and not self._is_current(other.entry) and not visit.entry.step.urgent:
                    visit.behind = other.entry.step.summary
                    return False
            visit.applying = True
            return True

    def _end(self, visit: _Visit, result: Verdict | Failure) -> None:
        entry = visit.entry
        with self._permission:
            del self._visits[entry.step.id]
        entry.checked = visit.began
        if not isinstance(result, Fine):
            entry.drift_expected |= visit.drift_expected
        if not self._is_current(entry):
            if visit.applying:  # It has changed the node under the present plan.
                for other in self.progress.values():
                    other.drift_expected, other.due = True, 0
            return
        if visit.applying and isinstance(result, Fine):
            self._expect_drift_below(entry)
        if isinstance(result, Drifted) and visit.behind:
            result = Waiting(f"waiting for the end of earlier work on {visit.behind}", poll=_DROPPED_POLL)
        outdated = isinstance(result, Failure | Waiting) and visit.began < self._started_over
        if not outdated:
            self._conclude(entry, result, visit.applying)

    def _conclude(self, entry: Progress, result: Verdict | Failure, applied: bool) -> None:
        now, step = self._clock(), entry.step
        entry.seen = result.seen if isinstance(result, Verdict) else Seen()
        entry.held_by_pause = isinstance(result, Waiting) and result.for_pause
        entry.waiting_since = (entry.waiting_since or now) if isinstance(result, Waiting) else None
        if isinstance(result, Failure):
            pause = self._back_off(entry, applied)
            self._fail(entry, result)
        elif isinstance(result, Drifted) and self.paused:
            entry.held_by_pause = True
            self._enter(entry, "waiting", PAUSED_PREFIX + result.message)
            pause = _FAILED_POLL
        elif not isinstance(result, Waiting) and entry.recurs(now):
            broken = isinstance(result, Drifted)
            why = f"{step.summary} was repaired {REPAIRS} times in {REPAIR_WINDOW // 60} minutes"
            why += f"; {result.message}" if broken else ""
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
            if entry.error and entry.error.severity in ("degraded", "pending"):
                self._forget_below(entry)
            self._enter(entry, "done", result.message)
            entry.failure, entry.failures, entry.was_done = None, 0, True
            pause = step.interval - now % step.interval  # Steps that come due together share one survey.
        entry.due = min(entry.due, now + pause)  # An event during the visit has already made it due.

    def _back_off(self, entry: Progress, applied: bool) -> float:
        """Returns the pause until the next check. Only a failed apply puts the next apply off."""
        if not applied:
            is_first = entry.error is None
            return min(entry.step.backoff, _FAILED_POLL) if is_first else _FAILED_POLL
        entry.failures += 1
        pause = pause_after(entry.failures, entry.step.backoff)
        entry.apply_at, entry.evidence = self._clock() + pause, None
        return min(_FAILED_POLL, pause)

    def _expect_drift_below(self, parent: Progress) -> None:
        """What the steps below must now do again follows from this step's work, and is no repair."""
        changed = {parent.step.id}
        for name, entry in self.progress.items():
            if changed.intersection(entry.step.after):
                changed.add(name)
                entry.drift_expected, entry.due = True, 0

    def _forget_below(self, parent: Progress) -> None:
        """The steps below it went on without what it has now brought."""
        for entry in self.progress.values():
            if parent.step.id in entry.step.after:
                entry.state, entry.due, entry.drift_expected = "pending", 0, True

    def _wait(self, entry: Progress, verdict: Waiting, waited: float) -> float:
        then = verdict.then
        # Patience is for things that are yet to arrive. One that was there and is gone is a loss now.
        if then and (waited >= verdict.patience or (entry.was_done and then.severity == "degraded")):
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
        lower_if_optional(entry.step, failure)
        if not entry.error or (entry.error.cause, entry.message) != (failure.cause, failure.message):
            log_failure(failure, step=entry.step.id)
            entry.seconds = self._clock() - (entry.began or self._clock())
        entry.state, entry.message, entry.failure = STATE_OF[failure.severity], failure.message, failure
        entry.began = None
