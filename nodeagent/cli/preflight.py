import os
import sys
from argparse import Namespace
from typing import Any

from nodeagent.cli import render
from nodeagent.model import terminal
from nodeagent.model.errors import Cause, Failure, printable
from nodeagent.operations import inputs
from nodeagent.operations.preflight import checks
from nodeagent.system import files

_MARK = {"OK": "done", "WARNING": "warning", "ERROR": "failed"}


def _ignored_checks(values: list[str]) -> set[str]:
    """The names in all uses of --ignore-preflight-errors."""
    ignored = {name.strip().lower() for name in ",".join(values).split(",")} - {""}
    if unknown := ignored - {"all", *checks.NAMES}:
        raise Failure(Cause.USAGE, f"there is no check {min(unknown)!r}; they are {', '.join(checks.NAMES)}")
    return ignored


def _line(entry: dict[str, Any]) -> str:
    mark = render.mark(_MARK[entry["status"]], sys.stdout)
    return f"  {mark} {entry['status']:<8}{entry['name']:<14}{entry['message']}"


def run(options: Namespace) -> int:
    ignored = _ignored_checks(options.ignore_preflight_errors)
    config = inputs.configuration(options.config, files.ROOT, options.from_cse_env)
    if os.geteuid():
        terminal.say(
            "warning: without root, some of containerd's files and the remembered size may be out of sight"
        )

    results: list[dict[str, Any]] = []
    fatal = []
    for name, result in checks.run(config, options.next_boot):
        entry: dict[str, Any] = {"name": name, "status": "OK", "message": printable(str(result))}
        if isinstance(result, Failure):
            excused = name in ignored or "all" in ignored
            entry["status"] = "ERROR" if result.severity == "error" and not excused else "WARNING"
            entry |= {"code": result.cause.code, "remedy": result.cause.remedy, "ignored": excused}
            if not excused and (result.severity == "error" or options.fail_on_warnings):
                fatal.append(result)
        results.append(entry)

    fatal.sort(key=lambda failure: failure.severity != "error")  # Errors come before warnings.
    error = fatal[0].document() if fatal else None
    lines = [_line(entry) for entry in results]
    render.report(options.output, {"passed": not error, "checks": results, "error": error}, lines)
    return render.failure(error, as_json=False) if error else 0
