"""The status that the daemon publishes, for commands that must answer without it."""

import json
import time
from pathlib import Path

from nodeagent import paths
from nodeagent.host import files, locks
from nodeagent.status import Status, blank, stopped


def timestamp(moment: float | None = None) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(moment))


def publish(status: Status) -> None:
    files.write(paths.STATUS, json.dumps(status))


def last(path: Path = paths.STATUS) -> Status | None:
    try:
        status: Status = json.loads(files.read(path) or "")
        if status["version"] != 1:
            return None
        status = blank("stopped") | status
        return status if path == paths.STATUS else _checked(status)
    except (ValueError, LookupError, TypeError, RecursionError):
        return None


def _checked(status: Status) -> Status | None:
    """For a copy, as in a bundle. The daemon's own file is spared the import, which would slow `status`."""
    import msgspec

    try:
        return msgspec.convert(status, Status)
    except msgspec.ValidationError:
        return None


def current() -> Status:
    """The file outlives a daemon that was killed; the lock does not."""
    status = last()
    if status and (status["state"] == "stopped" or locks.holder(paths.LOCK) is not None):
        return status
    return stopped(status, timestamp())
