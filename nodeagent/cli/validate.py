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
    for fault in found.faults:
        checks.append(
            {"name": "health", "status": "ERROR", "pci": fault.pci, "message": printable(fault.message)}
        )
    return sorted(checks, key=lambda check: (check["pci"] is None, check["pci"] or ""))


def _line(check: dict[str, Any]) -> str:
    mark = render.mark(_MARK[check["status"]], sys.stdout)
    return f"  {mark} {check['status']:<8}{check['pci'] or 'node':<14}{check['name']:<12}{check['message']}"


def run(options: Namespace) -> int:
    found = validate(options.level)
    checks, error = _checks(found), found.error
    verdict = "this node is not fit" if error else "no check has failed"
    if found.untested:
        verdict += f"; the self-test has no result for {', '.join(found.untested)}"
    document = {"fit": not error, "checks": checks, "untested": found.untested, "error": error}
    render.report(options.output, document, [*map(_line, checks), verdict])
    return render.failure(error, as_json=False) if error else 0
