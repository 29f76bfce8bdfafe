"""What the commands that steer the daemon share."""

import os
import signal

from nodeagent import paths
from nodeagent.errors import Cause, Failure
from nodeagent.host import locks, records, systemd


def require_root(command: str) -> None:
    if os.geteuid():
        raise Failure(Cause.NOT_ROOT, f"{command} changes this machine")


def refuse_if_paused() -> None:
    if records.pause():
        raise Failure(Cause.PAUSED, "it changes nothing while it is")


def nudge() -> bool:
    """Has the daemon read its records and check everything again. Returns whether there is one."""
    if running := locks.holder(paths.LOCK) is not None:
        systemd.signal(paths.SERVICE, signal.SIGHUP)
    return running
