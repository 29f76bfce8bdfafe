"""What the commands that steer the daemon share."""

import signal

from nodeagent import paths
from nodeagent.errors import Cause, Failure
from nodeagent.host import locks, records, systemd


def refuse_if_paused() -> None:
    if records.pause():
        raise Failure(Cause.PAUSED, "it changes nothing while it is")


def nudge() -> bool:
    """Has the daemon read its records and check everything again. Returns whether there is one."""
    if running := locks.holder(paths.LOCK) is not None:
        systemd.signal(paths.SERVICE, signal.SIGHUP)
    return running
