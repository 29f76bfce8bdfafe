from argparse import Namespace

from nodeagent.cli import render
from nodeagent.operations.pause import pause
from nodeagent.system.stored import statusfile


def run(options: Namespace) -> int:
    until = pause(options.seconds)
    end = statusfile.timestamp(until) if until else None
    line = f"paused until {end or '`nodeagent resume`'}"
    render.report(options.output, {"paused": True, "until": end}, [line])
    return 0
