"""Follows the daemon's status up to a milestone, telling the story as it goes."""

import shutil
import sys
import time

from nodeagent.cli import render
from nodeagent.model import paths, terminal
from nodeagent.model.errors import Cause, ErrorDocument, Failure
from nodeagent.model.status import Milestone, Role, Status, has_expired, outcome, steps_of
from nodeagent.system.stored import statusfile

_EXPIRED_SECONDS = 3


class Story:
    """A line for each step that ends. Those under way get a live line on a terminal, else a line if slow."""

    def __init__(self) -> None:
        self._said: set[object] = set()
        self._running_since: dict[str, float] = {}
        self._live = render.is_terminal(sys.stderr)
        self._began = time.monotonic()

    def tell(self, status: Status, milestone: Milestone) -> None:
        self.clear()
        if status["story"] and self._is_new(status["story"][0]):
            terminal.say("\n".join(status["story"]))
        for warning in filter(self._is_new, status["warnings"]):
            terminal.say(f"warning: {warning}")
        busy = []
        for step in steps_of(status, milestone):
            state = step["state"]
            if state in ("running", "waiting") and self._live:
                busy.append(f"{step['summary']}: {step['message']}")
            elif state in ("pending", "warning") or (state == "running" and not self._is_slow(step["id"])):
                continue
            elif state == "done" and not status["story"]:
                continue  # It is told after the plan.
            elif self._is_new((step["id"], state, "" if state == "done" else step["message"])):
                print(render.step_line(step, sys.stderr), file=sys.stderr, flush=True)
        if busy:
            text = f"({time.monotonic() - self._began:.0f} s) {'; '.join(busy)}"
            text = text[: max(shutil.get_terminal_size().columns - 5, 10)]
            print(f"  {render.mark('running', sys.stderr)} {text}", end="", file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._live:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    def _is_slow(self, step: str) -> bool:
        return time.monotonic() - self._running_since.setdefault(step, time.monotonic()) > 2

    def _is_new(self, key: object) -> bool:
        new = key not in self._said
        self._said.add(key)
        return new


def _is_coming_back() -> bool:
    """Whether systemd is starting or restarting the daemon."""
    try:
        from nodeagent.system.units import systemd

        unit = systemd.unit(paths.SERVICE)
    except Failure:
        return False
    return unit.running or unit.has_job


def _less(status: Status, without: Role | None) -> Status:
    """The status as it would be without the steps of that role."""
    left_out = [step for step in status["steps"] if without and step["role"] == without]
    is_their_error = any(step["error"] == status["error"] for step in left_out)
    steps = [step for step in status["steps"] if step not in left_out]
    return status | {"steps": steps, "error": None if is_their_error else status["error"]}


def not_in_force(status: Status) -> ErrorDocument | None:
    """Why the configuration is not in force on a node that may well be ready."""
    change = status["pendingChange"]
    return change["error"] if change else None


def _is_changing(status: Status) -> bool:
    """Whether a planned change is being prepared or carried out, and may yet succeed."""
    if not_in_force(status) or status["state"] in ("reboot-required", "paused"):
        return False
    if status["upgrade"]:
        from nodeagent.system.stored import records  # `wait` is spared the import.

        return not ((record := records.upgrade()) and record.stuck)
    return status["pendingChange"] is not None


def follow(milestone: Milestone, seconds: float, since: float = 0, without: Role | None = None) -> Status:
    """Returns once the milestone is reached or has failed.

    `since` is when a configuration was handed over: older verdicts do not count, and its changes are awaited.
    """
    deadline, story = time.monotonic() + seconds, Story()
    current_at = time.monotonic()
    try:
        while True:
            if not has_expired(status := statusfile.current()):
                current_at = time.monotonic()
            if status["state"] == "stopped":
                if not _is_coming_back() and (status := statusfile.current())["state"] == "stopped":
                    raise Failure(Cause.AGENT_NOT_RUNNING, f"{paths.SERVICE} is stopped")
            elif has_expired(status):
                # A daemon that has just taken its lock is about to write its first status.
                if time.monotonic() > current_at + _EXPIRED_SECONDS:
                    return status
            elif status["checkedSince"] >= since:
                awaited = _less(status, without)
                story.tell(awaited, milestone)
                result = outcome(awaited, milestone)
                if result and not (since and _is_changing(status)):
                    return status
                if status["state"] == "paused" and any(step["heldByPause"] for step in status["steps"]):
                    raise Failure(Cause.PAUSED, f"{milestone} cannot be reached meanwhile")
            if time.monotonic() >= deadline:
                busy = [
                    f"{s['summary']}: {s['message']}"
                    for s in status["steps"]
                    if s["state"] in ("running", "waiting")
                ]
                raise Failure(Cause.WAIT_TIMED_OUT, "; ".join([f"no {milestone} after {seconds:g} s", *busy]))
            time.sleep(0.05)
    finally:
        story.clear()


def conclude(
    status: Status, milestone: Milestone, output: str, then: str = "", without: Role | None = None
) -> int:
    if isinstance(error := outcome(_less(status, without), milestone), dict):
        return render.failure(error, output == "json")
    if status["state"] == "no-gpu":
        left_alone = status["gpus"]["pci"] and status["story"]
        line = status["story"][-1] if left_alone else "no NVIDIA GPU: nothing to do"
    elif status["conditions"][0]["status"] == "True":
        line = f"ready: {status['conditions'][0]['message']}"
    else:
        line = f"the driver is ready{then}"
    render.report(output, status, [line])
    return 0
