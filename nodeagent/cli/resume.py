from argparse import Namespace

from nodeagent.cli import render
from nodeagent.operations.pause import resume


def run(options: Namespace) -> int:
    daemon_runs = resume(options.clear_faults)
    lines = []
    if options.clear_faults:
        lines.append("this boot's faults are cleared; one that the driver still reports comes back")
    lines.append("resumed" if daemon_runs else "the pause is over; `nodeagent start` starts the agent")
    render.report(options.output, {"paused": False, "until": None}, lines)
    return 0
