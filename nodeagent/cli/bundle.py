import json
import os
import time
from argparse import Namespace
from pathlib import Path

from nodeagent.cli import render
from nodeagent.model import terminal
from nodeagent.model.errors import Failure
from nodeagent.operations import inputs
from nodeagent.operations.bundle.archive import _SECONDS, _diagnosis, archive
from nodeagent.operations.bundle.collectors import Entries, collectors
from nodeagent.operations.doctor import probes
from nodeagent.system import files


def run(options: Namespace) -> int:
    if os.geteuid():
        terminal.say("warning: without root, the configuration and the logs may be left out")
    jobs, clean = collectors(inputs.configuration_in_force(files.ROOT)[0], _SECONDS - 1)
    jobs["doctor"] = lambda: _diagnosis(clean)
    results = probes.together(jobs, _SECONDS)
    entries: Entries = {}
    missing = {name: f"it did not finish in {_SECONDS} s" for name in jobs if name not in results}
    for name, result in results.items():
        if isinstance(result, Failure):
            missing[name] = clean(result.message)
        else:
            entries |= result
    entries["reports/missing.json"] = json.dumps(missing, indent=2)
    path = options.file or Path(
        time.strftime(f"nodeagent-{os.uname().nodename}-%Y%m%dT%H%M%SZ.tar.gz", time.gmtime())
    )
    files.write(path, archive(entries), 0o600)
    lines = [f"warning: {name} is left out: {why}" for name, why in missing.items()]
    render.report(options.output, {"file": str(path), "missing": missing}, [*lines, f"wrote {path}"])
    return 0
