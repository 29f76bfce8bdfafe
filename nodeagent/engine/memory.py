"""What steps remember between their visits. None of it outlasts the daemon."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from nodeagent.engine.step import Fine, Step, Verdict
from nodeagent.model.errors import Failure

_RETRY_SECONDS = 25


class Memory:
    """Something that steps remember. Each kind lives beside the steps that use it."""

    def start_over(self) -> None:
        """Forget what `nodeagent start`, a reload or the end of a pause should look at anew."""


class GivenUp(Memory):
    """Changes that were tried and taken back, by their circumstances. Only `start` tries them again."""

    def __init__(self) -> None:
        self.failures: dict[object, Failure] = {}

    def start_over(self) -> None:
        self.failures.clear()


class _Validity(NamedTuple):
    reached_under: object  # The step and its circumstances.
    until: float


class CostlyVerdicts(Memory):
    """Verdicts that are costly to reach, each kept until its circumstances change."""

    def __init__(self) -> None:
        self._verdicts: dict[str, Verdict] = {}
        self._reached_under: dict[str, object] = {}
        self._valid: dict[str, _Validity] = {}

    def verdict(self, step: Step[Any], circumstances: object, reach: Callable[[], Verdict]) -> Verdict:
        """The step's kept verdict, or a new one from `reach` if that has expired or the circumstances differ.

        A verdict that is not `Fine` is kept only briefly, because its cause may end unseen.
        """
        under = (step, circumstances)
        kept = self._valid.get(step.id)
        if kept is None or kept.reached_under != under or time.monotonic() > kept.until:
            # If `start_over` replaces the dictionary during `reach`, the verdict is too old for whoever
            # called that. Its validity then goes into the discarded dictionary.
            valid = self._valid
            verdict = reach()
            self._verdicts[step.id] = verdict
            self._reached_under[step.id] = under
            seconds = float("inf") if isinstance(verdict, Fine) else _RETRY_SECONDS
            valid[step.id] = _Validity(under, until=time.monotonic() + seconds)
        return self._verdicts[step.id]

    def last(self, step: Step[Any]) -> Verdict | None:
        return self._verdicts.get(step.id)

    def still_fine(self, step: Step[Any], circumstances: object) -> Fine | None:
        """The last verdict, even if it has expired, provided that it was good and nothing has changed."""
        verdict = self.last(step)
        is_same = self._reached_under.get(step.id) == (step, circumstances)
        return verdict if is_same and isinstance(verdict, Fine) else None

    def start_over(self) -> None:
        self._valid = {}
