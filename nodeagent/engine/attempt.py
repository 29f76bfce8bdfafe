"""One visit to a step, in a thread of its own: check, apply, check again."""

from collections.abc import Callable
from typing import Any

from structlog.contextvars import bind_contextvars

from nodeagent.engine.retry import retried
from nodeagent.engine.step import Drifted, Step, Verdict
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.log import listener, log


def lower_if_optional(step: Step[Any], failure: Failure) -> None:
    """A step that no milestone needs cannot take the node out of service."""
    if step.milestone == "none" and failure.severity != "warning":
        failure.severity = "pending" if step.prepares_change else "warning"


def attempt(
    step: Step[Any],
    host: object,
    may_apply: Callable[[Drifted], bool],
    wanted: Callable[[], bool],
    progress: Callable[[str], None],
) -> Verdict | Failure:
    """Returns `Drifted` only where it was not allowed to apply."""
    bind_contextvars(step=step.id)
    listener.set(progress)
    said: set[str] = set()

    def once() -> Verdict:
        verdict = step.check(host)
        if not (isinstance(verdict, Drifted) and wanted() and may_apply(verdict)):
            return verdict
        say(verdict.message, log.info)
        step.apply(host)
        verdict = step.check(host)
        if isinstance(verdict, Drifted):
            raise Failure(step.cause, verdict.message)
        return verdict

    def say(text: str, emit: Callable[[str], None]) -> None:
        if text not in said:
            said.add(text)
            emit(text)
            progress(text)

    try:
        return retried(once, step.retry_seconds, lambda why: say(f"{why}; retrying", log.warning), wanted)
    except Exception as error:
        failure = Failure.of(error)
        lower_if_optional(step, failure)
        if failure.cause is Cause.INTERNAL_ERROR:
            log.error("unexpected exception", exc_info=error)
        return failure


def converge(step: Step[Any], host: object) -> Verdict:
    """For a command that runs a step with no engine. Raises the step's failure."""
    result = attempt(step, host, may_apply=lambda _: True, wanted=lambda: True, progress=lambda _: None)
    if isinstance(result, Failure):
        raise result
    return result
