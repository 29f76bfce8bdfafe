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
    outcome,
    reason_of,
    steps_of,
)
from nodeagent.plan.plan import Plan

T = TypeVar("T")

_UNCOUNTED = ("pending", "degraded", "warning")
_LESSER = ("pending", "warning")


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
    if (error := status["error"]) and "failed" in states:
        return "reboot-required" if error["code"] == Cause.REBOOT_REQUIRED.code else "failed"
    if error:
        return "degraded"
    if plan and states <= set(PASSED):
        return "ready" if plan.hardware.kinds else "no-gpu"
    return "waiting" if "waiting" in states and "running" not in states else "starting"


def _condition(
    kind: str, milestone: Milestone, status: Status, before: Status | None, now: str, summary: str
) -> Condition:
    result = outcome(status, milestone)
    steps = steps_of(status, milestone)
    if isinstance(result, dict):
        truth, reason, message = "False", reason_of(result), result["message"]
    elif status["state"] == "no-gpu":
        truth, reason, message = "False", "NoGpu", "this host has no NVIDIA GPU"
        message = status["story"][-1] if status["gpus"]["pci"] and status["story"] else message
    elif result:
        truth, reason, message = "True", "GpusAdvertised" if milestone == "ready" else "DriverWorks", summary
    else:
        busy = [step["message"] for step in steps if step["state"] in ("running", "waiting")]
        truth, reason, message = "False", "InProgress", "; ".join(busy) or "checking"
    previous = [
        c for c in (before["conditions"] if before else []) if (c["type"], c["status"]) == (kind, truth)
    ]
    since = previous[0]["lastTransitionTime"] if previous else now
    return {"type": kind, "status": truth, "reason": reason, "message": message, "lastTransitionTime": since}


def status_of(
    plan: Plan | None,
    progress: Sequence[Progress],
    troubles: Sequence[Failure],
    before: Status | None,
    now: str,
) -> Status:
    """`troubles` are the daemon's own, which belong to no step."""
    status = blank("starting")
    status["steps"] = [_step(entry) for entry in progress]
    failures = [*(entry.error for entry in progress if entry.error), *troubles]
    worst = [f for severity in ("error", "degraded") for f in failures if f.severity == severity]
    status["error"] = worst[0].document() if worst else None
    status["warnings"] = [f"E{f.cause.code} {f.message}" for f in failures if f.severity in _LESSER]
    status["pendingChange"] = _pending_change(progress)
    summing_up = [entry for entry in progress if entry.step.sums_up and entry.step.milestone != "none"]
    allocator = summing_up[-1] if summing_up else None
    if plan:
        facts = plan.facts
        status["sku"], status["allocator"] = plan.hardware.sku, plan.allocator
        # The story waits for IMDS's first answer or failure, so that it is told once.
        if not any(entry.step.role == "size" and entry.state not in PASSED for entry in progress):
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
    status["conditions"] = [
        _condition("Ready", "ready", status, before, now, allocator.message if allocator else ""),
        _condition(
            "DriverReady", "driver", status, before, now, "the driver, the fabric and the runtime work"
        ),
    ]
    return status
