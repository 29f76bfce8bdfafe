import time
from argparse import Namespace

from nodeagent.cli import render
from nodeagent.model import paths
from nodeagent.model.errors import Cause, Failure
from nodeagent.operations.control import nudge
from nodeagent.operations.privileges import require_root
from nodeagent.system.stored import statusfile

_ANSWER_SECONDS = 30


def run(options: Namespace) -> int:
    require_root("resume")
    if options.clear_faults:
        if statusfile.current()["state"] == "stopped":
            raise Failure(Cause.AGENT_NOT_RUNNING, "only the daemon can clear faults")
        paths.CLEAR_FAULTS.parent.mkdir(exist_ok=True)
        paths.CLEAR_FAULTS.touch()
    paths.PAUSE.unlink(missing_ok=True)
    running, deadline = nudge(), time.monotonic() + _ANSWER_SECONDS
    while running and (statusfile.current()["state"] == "paused" or paths.CLEAR_FAULTS.exists()):
        if time.monotonic() > deadline:
            raise Failure(Cause.WAIT_TIMED_OUT, "the pause is over, but the daemon has not answered")
        time.sleep(0.05)
    line = "resumed" if running else "the pause is over; `nodeagent start` starts the agent"
    cleared = ["this boot's faults are cleared; one that the driver still reports comes back"]
    lines = [*cleared, line] if options.clear_faults else [line]
    render.report(options.output, {"paused": False, "until": None}, lines)
    return 0
