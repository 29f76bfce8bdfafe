import sys
from argparse import Namespace

from nodeagent.cli import render
from nodeagent.model.status import PAUSED_PREFIX, Status
from nodeagent.system.stored import statusfile


def _lines(status: Status) -> list[str]:
    conditions = status["conditions"]
    # An error of many lines is printed whole at the end.
    summary = conditions[0]["message"].removeprefix(PAUSED_PREFIX).partition("\n")[0] if conditions else None
    lines = [status["state"] if summary is None else f"{status['state']}: {summary}", *status["story"][:1]]
    if status["state"] == "stopped":
        lines += ["`nodeagent start` starts it"]
    elif status["story"]:
        for title, figures in (("GPUs", status["gpus"]), ("versions", status["versions"])):
            shown = [
                f"{key} {value}" for key, value in figures.items() if value is not None and key != "image"
            ]
            lines.append(f"{title}: {' · '.join(shown)}")
    if status["state"] != "stopped":
        lines += [render.step_line(step, sys.stdout).partition("\n")[0] for step in status["steps"]]
    lines += [f"warning: {warning}" for warning in status["warnings"]]
    return lines + (render.error_lines(status["error"]) if status["error"] else [])


def run(options: Namespace) -> int:
    status = statusfile.current()
    render.report(options.output, status, _lines(status))
    return 0
