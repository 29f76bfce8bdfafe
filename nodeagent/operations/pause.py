"""Begins and ends a pause, in which the daemon changes and repairs nothing."""

import time

from nodeagent.model import paths
from nodeagent.model.errors import Cause, Failure
from nodeagent.operations.control import reload_daemon
from nodeagent.operations.privileges import require_root
from nodeagent.system.stored import records, statusfile, store

_QUIET_SECONDS = 60
_ANSWER_SECONDS = 30
_POLL_SECONDS = 0.05


def pause(seconds: float | None) -> float | None:
    """Begin a pause, and wait until the agent changes nothing more. Returns its end on the wall clock."""
    require_root("pause")
    until = time.time() + seconds if seconds is not None else None
    store.save(paths.PAUSE, records.Pause(until=until))
    reload_daemon()
    deadline = time.monotonic() + _QUIET_SECONDS
    while (status := statusfile.current())["state"] != "stopped" and records.pause():
        busy = status["applying"]
        if status["state"] == "paused" and not busy:
            break
        if time.monotonic() > deadline:
            raise Failure(
                Cause.WAIT_TIMED_OUT, f"the pause holds, but this has yet to end: {', '.join(busy)}"
            )
        time.sleep(_POLL_SECONDS)
    return until


def resume(clear_faults: bool) -> bool:
    """End the pause, and wait for the daemon to take that in. Returns whether a daemon runs."""
    require_root("resume")
    if clear_faults:
        if statusfile.current()["state"] == "stopped":
            raise Failure(Cause.AGENT_NOT_RUNNING, "only the daemon can clear faults")
        paths.CLEAR_FAULTS.parent.mkdir(exist_ok=True)
        paths.CLEAR_FAULTS.touch()
    paths.PAUSE.unlink(missing_ok=True)
    if not reload_daemon():
        return False
    deadline = time.monotonic() + _ANSWER_SECONDS
    while statusfile.current()["state"] == "paused" or paths.CLEAR_FAULTS.exists():
        if time.monotonic() > deadline:
            raise Failure(Cause.WAIT_TIMED_OUT, "the pause is over, but the daemon has not answered")
        time.sleep(_POLL_SECONDS)
    return True
