"""The process behind nodeagent.service: it gives the loop the real clock, events, facts and outputs."""

import os
import time
from contextlib import suppress

from pystemd.daemon import notify, watchdog_enabled

from nodeagent import __version__
from nodeagent.daemon.events import Events
from nodeagent.daemon.loop import Daemon
from nodeagent.daemon.planning import Planning
from nodeagent.model import paths
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.events import EVIDENCE, XID
from nodeagent.model.log import log
from nodeagent.model.status import blank
from nodeagent.nvidia.host import Host
from nodeagent.nvidia.kernel.follower import Follower
from nodeagent.nvidia.nvml.probe import Nvml
from nodeagent.outputs.cluster import Reporter
from nodeagent.outputs.publisher import Outputs
from nodeagent.plan import inventory
from nodeagent.system import locks
from nodeagent.system.stored import statusfile
from nodeagent.system.web import proxy


def _show_in_systemd(line: str) -> None:
    notify(False, status=line.replace("\n", " "))


def _longest_wait() -> float | None:
    """Half of the period of systemd's watchdog, in seconds. None if the watchdog is off."""
    microseconds: int = watchdog_enabled(False)
    return microseconds / 1e6 / 2 if microseconds else None


def serve() -> int:
    """Runs the daemon until it is told to stop, and then ends the process."""
    events = Events(longest_wait=_longest_wait())
    proxy.adopt_environment_file()
    if locks.take(paths.LOCK) is None:
        raise Failure(Cause.USAGE, f"another daemon holds {paths.LOCK}")
    with suppress(OSError):  # The loop reports a status that cannot be written.
        statusfile.publish(blank("starting"))  # The last daemon's verdicts must not pass for this one's.
    log.info(f"nodeagent {__version__} is starting")
    notify(False, ready=1)
    host = Host(
        Nvml(lambda: events.tell(EVIDENCE)), Follower(lambda: events.tell(XID, EVIDENCE)), tell=events.tell
    )
    outputs = Outputs(Reporter(events.wake), events.wake, _show_in_systemd)
    daemon = Daemon(host, time.monotonic, events, Planning(inventory.gather), outputs)
    while daemon.turn():
        notify(False, watchdog=1)
    log.info("stopping; the driver, the plugin and any package job go on")
    notify(False, stopping=1)
    os._exit(0)  # A step may be waiting in its thread, and every step is safe to cut short.
