import os
import time
from argparse import Namespace
from pathlib import Path

from nodeagent.cli import render
from nodeagent.model import terminal
from nodeagent.operations.bundle import archive


def run(options: Namespace) -> int:
    if os.geteuid():
        terminal.say("warning: without root, the configuration and the logs may be left out")
    dated_name = time.strftime(f"nodeagent-{os.uname().nodename}-%Y%m%dT%H%M%SZ.tar.gz", time.gmtime())
    path = options.file or Path(dated_name)
    missing = archive.write(path)
    lines = [f"warning: {name} is left out: {why}" for name, why in missing.items()]
    render.report(options.output, {"file": str(path), "missing": missing}, [*lines, f"wrote {path}"])
    return 0
