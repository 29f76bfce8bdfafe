"""From the plan and the steps' progress to the status document. No I/O."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from nodeagent.engine.progress import Progress
from nodeagent.model.errors import Cause, Failure, printable
from nodeagent.model.status import (
    PASSED,
    Condition,
    Milestone,
    PendingChange,
    State,
    Status,
    StepStatus,
    blank,
    fitness_of,
    outcome,
    reason_of,
    steps_of,
)
from nodeagent.plan.plan import Plan

T = TypeVar("T")

_UNCOUNTED = ("pending", "degraded", "warning")  # The allocator's states in which it may not have counted.
_LESSER = ("pending", "warning")  # The severities that leave the node ready.


def _step(entry: Progress) -> StepStatus:
    return {
        "id": entry.step.id,
        "summary": entry.step.summary,
        "milestone": entry.step.milestone,
        "state": entry.state,
        "seconds": round(entry.seconds, 1),
        "message": entry.message,
        "error": entry.error.document() if entry.error else None,
        "role": entry.step.role,
        "heldByPause": entry.state == "waiting" and entry.held_by_pause,
    }


def _latest(figures: Iterable[T | None]) -> T | None:
    """The figure of the last step that has one."""
    known = [figure for figure in figures if figure is not None]
    return known[-1] if known else None


def _gpu_counts(
    plan: Plan, progress: Sequence[Progress], allocator: Progress | None
) -> dict[str, int | None]:
    """A count is unknown while the step that makes it cannot be reached, which is not the same as none."""
    is_loaded = plan.facts.driver.loaded is not None
    driver = _latest(entry.seen.driver_gpus for entry in progress)
    if driver is None and not is_loaded:
        driver = 0
    advertised = _latest(entry.seen.advertised_gpus for entry in progress)
    is_unreached = plan.hardware.kinds and is_loaded and allocator and allocator.state in _UNCOUNTED
    if advertised is None and not is_unreached:
        advertised = 0
    return {
        "expected": plan.hardware.expected,
        "pci": len(plan.facts.gpus or ()),
        "driver": driver,
        "advertised": advertised,
    }


def _pending_change(progress: Sequence[Progress]) -> PendingChange | None:
    for entry in progress:
        if entry.error and entry.error.severity == "pending":
            return {"step": entry.step.id, "message": entry.message, "error": entry.error.document()}
    for entry in progress:
        if entry.step.prepares_change and entry.state in ("pending", "running", "waiting"):
            return {"step": entry.step.id, "message": entry.message, "error": None}
    return None


def _state(status: Status, plan: Plan | None) -> State:
    states = {step["state"] for step in steps_of(status, "ready")}
    error = status["error"]
    if error and "failed" in states:
        return "reboot-required" if error["code"] == Cause.REBOOT_REQUIRED.code else "failed"
    if error:
        return "degraded"
    if plan and states <= set(PASSED):
        return "ready" if plan.hardware.kinds else "no-gpu"
    return "waiting" if "waiting" in states and "running" not in states else "starting"


def _first_of_the_worst(failures: Sequence[Failure]) -> Failure | None:
    """The failure that becomes the status's error. Warnings never do."""
    for severity in ("error", "degraded"):
        for failure in failures:
            if failure.severity == severity:
                return failure
    return None


def _verdict(status: Status, milestone: Milestone, summary: str) -> tuple[str, str, str]:
    """The status, reason and message of a milestone's condition. `summary` is the message for success."""
    result = outcome(status, milestone)
    if isinstance(result, dict):
        return "False", reason_of(result), result["message"]
    if status["state"] == "no-gpu":
        gpus_are_left_alone = status["gpus"]["pci"] and status["story"]
        return "False", "NoGpu", status["story"][-1] if gpus_are_left_alone else "this host has no NVIDIA GPU"
    if result:
        reason = "GpusAdvertised" if milestone == "ready" else "DriverWorks"
        return "True", reason, summary
    steps = steps_of(status, milestone)
    busy = [step["message"] for step in steps if step["state"] in ("running", "waiting")]
    return "False", "InProgress", "; ".join(busy) or "checking"


def _transition_time(kind: str, truth: str, before: Status | None, now: str) -> str:
    if before:
        for condition in before["conditions"]:
            if condition["type"] == kind and condition["status"] == truth:
                return condition["lastTransitionTime"]
    return now


def _condition(
    kind: str, milestone: Milestone, status: Status, before: Status | None, now: str, summary: str
) -> Condition:
    truth, reason, message = _verdict(status, milestone, summary)
    since = _transition_time(kind, truth, before, now)
    return {"type": kind, "status": truth, "reason": reason, "message": message, "lastTransitionTime": since}


def status_of(
    plan: Plan | None,
    progress: Sequence[Progress],
    troubles: Sequence[Failure],
    before: Status | None,
    now: str,
) -> Status:
    """The status document for this plan and its steps' progress.

    `troubles` are the daemon's own failures, which belong to no step. `before` is the last document, from
    which an unchanged condition keeps its transition time.
    """
    status = blank("starting")
    status["steps"] = [_step(entry) for entry in progress]
    failures = [*(entry.error for entry in progress if entry.error), *troubles]
    worst = _first_of_the_worst(failures)
    status["error"] = worst.document() if worst else None
    status["warnings"] = [f"E{f.cause.code} {f.message}" for f in failures if f.severity in _LESSER]
    status["pendingChange"] = _pending_change(progress)
    summing_up = [entry for entry in progress if entry.step.sums_up and entry.step.milestone != "none"]
    allocator = summing_up[-1] if summing_up else None
    if plan:
        facts = plan.facts
        status["sku"], status["allocator"] = plan.hardware.sku, plan.allocator
        # The story waits for IMDS's first answer or failure, so that it is told once.
        awaits_size = any(entry.step.role == "size" and entry.state not in PASSED for entry in progress)
        if not awaits_size:
            status["story"] = [printable(line) for line in plan.story()]
        status["warnings"] += map(printable, plan.warnings)
        status["gpus"] = _gpu_counts(plan, progress, allocator)
        status["versions"] = {
            "image": printable(facts.system.title),
            "kernel": facts.kernel,
            "driver": facts.driver.loaded.version if facts.driver.loaded else None,
            "containerd": _latest(entry.seen.containerd_version for entry in progress),
        }
    status["state"] = _state(status, plan)
    status["fit"] = fitness_of(status)
    status["conditions"] = [
        _condition("Ready", "ready", status, before, now, allocator.message if allocator else ""),
        _condition(
            "DriverReady", "driver", status, before, now, "the driver, the fabric and the runtime work"
        ),
    ]
    return status
