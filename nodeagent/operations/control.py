"""What the commands that steer the daemon share."""

import signal

from nodeagent.model import paths
from nodeagent.model.errors import Cause, Failure
from nodeagent.system import locks
from nodeagent.system.stored import records
from nodeagent.system.units import systemd


def refuse_if_paused() -> None:
    if records.pause():
        raise Failure(Cause.PAUSED, "it changes nothing while it is")


def require_daemon(why: str) -> None:
    """Raises Failure unless the daemon runs, or systemd is about to start it again."""
    if locks.holder(paths.LOCK) is not None:
        return
    unit = systemd.unit(paths.SERVICE)
    if not (unit.running or unit.has_job):
        raise Failure(Cause.AGENT_NOT_RUNNING, why)


def reload_daemon() -> bool:
    """Has the daemon read its records and check everything again. Returns whether there is one."""
    if locks.holder(paths.LOCK) is None:
        return False
    systemd.signal(paths.SERVICE, signal.SIGHUP)
    return True
