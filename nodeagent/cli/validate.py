import sys
from argparse import Namespace
from typing import Any

from nodeagent.cli import render
from nodeagent.model.errors import printable
from nodeagent.operations.validate import Validation, validate

_MARK = {"OK": "done", "WARNING": "warning", "ERROR": "failed", "SKIPPED": "pending"}


def _checks(found: Validation) -> list[dict[str, Any]]:
    checks = [
        {"name": each.name, "status": each.status, "pci": each.pci, "message": printable(each.message)}
        for each in found.results
    ]
    if found.fault:
        checks.append({"name": "health", "status": "ERROR", "pci": None, "message": found.fault["message"]})
    return sorted(checks, key=lambda check: (check["pci"] is None, check["pci"] or ""))


def _line(check: dict[str, Any]) -> str:
    mark = render.mark(_MARK[check["status"]], sys.stdout)
    return f"  {mark} {check['status']:<8}{check['pci'] or 'node':<14}{check['name']:<12}{check['message']}"


def run(options: Namespace) -> int:
    found = validate(options.level)
    checks, error = _checks(found), found.error
    lines = [*map(_line, checks), "this node is not fit" if error else "this node is fit"]
    render.report(options.output, {"fit": not error, "checks": checks, "error": error}, lines)
    return render.failure(error, as_json=False) if error else 0
