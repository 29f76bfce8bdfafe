import time
from argparse import Namespace

from nodeagent.cli import render
from nodeagent.model import paths
from nodeagent.model.errors import Cause, Failure
from nodeagent.operations.control import nudge
from nodeagent.operations.privileges import require_root
from nodeagent.system.stored import records, statusfile, store

_QUIET_SECONDS = 60


def run(options: Namespace) -> int:
    require_root("pause")
    until = time.time() + options.seconds if options.seconds is not None else None
    store.save(paths.PAUSE, records.Pause(until=until))
    nudge()
    deadline = time.monotonic() + _QUIET_SECONDS
    # Once this returns, the operator counts on the agent to change nothing.
    while (status := statusfile.current())["state"] != "stopped" and records.pause():
        busy = status["applying"]
        if status["state"] == "paused" and not busy:
            break
        if time.monotonic() > deadline:
            raise Failure(
                Cause.WAIT_TIMED_OUT, f"the pause holds, but this has yet to end: {', '.join(busy)}"
            )
        time.sleep(0.05)
    end = statusfile.timestamp(until) if until else None
    render.report(
        options.output, {"paused": True, "until": end}, [f"paused until {end or '`nodeagent resume`'}"]
    )
    return 0
