"""The retry policies. Nothing below the engine retries, so attempts never multiply."""

from collections.abc import Callable
from typing import TypeVar

from tenacity import (
    RetryCallState,
    Retrying,
    retry_if_exception,
    stop_before_delay,
    wait_exponential,
    wait_random,
)

from nodeagent.model.errors import Failure

T = TypeVar("T")

_MOST_DOUBLINGS = 7


def retried(
    work: Callable[[], T],
    seconds: float,
    on_retry: Callable[[str], None] = lambda _: None,
    wanted: Callable[[], bool] = lambda: True,
) -> T:
    """Repeats `work` through transient failures, for up to `seconds` on the monotonic clock."""

    def announce(state: RetryCallState) -> None:
        assert state.outcome
        on_retry(str(state.outcome.exception()))

    return Retrying(
        retry=retry_if_exception(lambda error: isinstance(error, Failure) and error.transient and wanted()),
        # IMDS allows five requests a second, shared by the whole VM.
        wait=wait_exponential(multiplier=0.25, max=8) + wait_random(0, 0.25),
        stop=stop_before_delay(seconds),
        before_sleep=announce,
        reraise=True,
    )(work)


def pause_after(failures: int, first: float) -> float:
    """The pause before applying again after a reported failure. It doubles up to 128 times the first."""
    doublings = min(failures - 1, _MOST_DOUBLINGS)
    return first * (1 << doublings)
