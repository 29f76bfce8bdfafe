"""The status that the daemon publishes, for commands that must answer without it."""

import json
import time
from contextlib import suppress
from pathlib import Path

from nodeagent.model import paths
from nodeagent.model.status import Role, Status, StepStatus, blank, expired, stopped
from nodeagent.system import files, locks

RENEW_SECONDS = 10
VALID_SECONDS = 30

# Version 0.1.0 wrote no roles. Its status is still read from bundles, and while its daemon is being replaced.
_ROLES_IN_FIRST_RELEASE: dict[str, Role] = {
    "vm-size": "size",
    "driver-packages": "install",
    "driver-sysexts": "install",
    "driver-runfile": "install",
    "old-module": "install",
    "cuda": "cuda",
    "kubelet": "kubelet",
    "device-plugin": "allocator",
    "dra-driver": "allocator",
    "canary": "allocator",
    "gpus-listed": "foreign-allocator",
    "health": "health",
    "configuration": "configuration",
}


def timestamp(moment: float | None = None) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(moment))


def publish(status: Status, now: float | None = None) -> None:
    """Write the status file. If that fails, try to remove the older status, and raise OSError."""
    valid_until = (time.monotonic() if now is None else now) + VALID_SECONDS
    try:
        files.write(paths.STATUS, json.dumps(status | {"validUntil": valid_until}))
    except OSError:
        with suppress(OSError):
            paths.STATUS.unlink()
        raise


def last(path: Path | None = None) -> Status | None:
    """The status that was last written, however old. None if the file is missing or unusable."""
    path = path or paths.STATUS
    try:
        status: Status = json.loads(files.read(path) or "")
        if status["version"] != 1:
            return None
        status = blank("stopped") | status
        for step in status["steps"]:
            _add_later_keys(step)
        return status if path == paths.STATUS else _checked(status)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


def _add_later_keys(step: StepStatus) -> None:
    """Migrate a step from a status that an earlier release wrote."""
    step.setdefault("role", _ROLES_IN_FIRST_RELEASE.get(step["id"]))
    step.setdefault("heldByPause", step["message"].startswith("paused:"))


def _checked(status: Status) -> Status | None:
    """Validate a copy of a status, as in a bundle.

    The daemon's own file is not validated, because the import would slow `nodeagent status`.
    """
    import msgspec

    try:
        return msgspec.convert(status, Status)
    except msgspec.ValidationError:
        return None


def current(now: float | None = None) -> Status:
    """The last status, marked as stopped or expired if the daemon no longer renews it.

    The file outlives a daemon that was killed, but the lock does not. A stuck daemon's file expires.
    """
    status = last()
    if status and status["state"] == "stopped":
        return status
    if locks.holder(paths.LOCK) is None:
        return stopped(status, timestamp())
    if status:
        moment = time.monotonic() if now is None else now
        valid_until = status["validUntil"] or float("inf")  # The first release's daemon gives no limit.
        if moment <= valid_until:
            return status
    return expired(status, timestamp())
