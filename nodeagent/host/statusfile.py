"""The status that the daemon publishes, for commands that must answer without it."""

import json
import time
from pathlib import Path

from nodeagent import paths
from nodeagent.host import files, locks
from nodeagent.status import Status, blank, stopped


def timestamp() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


def publish(status: Status) -> None:
    files.write(paths.STATUS, json.dumps(status))


def last(path: Path = paths.STATUS) -> Status | None:
    try:
        status: Status = json.loads(files.read(path) or "")
        return blank("stopped") | status if status["version"] == 1 else None
    except (ValueError, LookupError, TypeError):
        return None


def current() -> Status:
    """The file outlives a daemon that was killed; the lock does not."""
    status = last()
    if status and (status["state"] == "stopped" or locks.holder(paths.LOCK) is not None):
        return status
    return stopped(status, timestamp())
