import os
from argparse import Namespace
from pathlib import Path

from nodeagent.cli import render
from nodeagent.health.findings import Finding
from nodeagent.model import terminal
from nodeagent.model.errors import Cause, Failure, printable
from nodeagent.operations.doctor import diagnosis
from nodeagent.operations.doctor.diagnosis import document
from nodeagent.operations.doctor.observing import observe
from nodeagent.system import files

_SHOWN = 20  # Findings in the text report. The JSON report has them all.
_SHOWN_EVIDENCE = 8
_SHORTEST_TIMEOUT = 0.1


def _lines(finding: Finding) -> list[str]:
    cause = finding.cause
    if finding.severity == "info":
        return [f"note: {cause.meaning}: {finding.message}"]
    lines = [
        finding.message,
        *finding.evidence[:_SHOWN_EVIDENCE],
        *(f"so: {text}" for text in finding.consequences),
    ]
    head = f"E{cause.code} {cause.meaning}"
    if finding.severity == "warning":
        head = f"warning: {head}"
    return [head, *(f"  {line}" for line in lines), f"  next: {cause.remedy}"]


def _root(options: Namespace) -> Path | None:
    """The root of the machine to look at, or None if only a kernel log was given."""
    root: Path | None = options.root
    if not root:
        return None if options.kernel_log else files.ROOT
    if not root.is_dir():
        raise Failure(Cause.USAGE, f"--root {root} is not a directory")
    return root.resolve()


def run(options: Namespace) -> int:
    root = _root(options)
    if root == files.ROOT and os.geteuid():
        terminal.say("warning: without root, kubelet is not asked which GPUs it has")
    seen = observe(root, options.kernel_log, max(options.timeout, _SHORTEST_TIMEOUT), try_cuda=True)
    findings = diagnosis.diagnose(seen)
    report = document(seen, findings)
    code = next((each.cause.code for each in findings if each.severity == "error"), 0)
    lines = []
    if not code and any(each.cause is Cause.UNFIT for each in findings):
        lines.append("pods can use the GPUs, but the hardware is not fit")
    elif not code:
        lines.append("no fault found" if report["healthy"] else "no fault found, but too little is known")
    lines += [line for finding in findings[:_SHOWN] for line in _lines(finding)]
    if len(findings) > _SHOWN:
        lines.append(f"and {len(findings) - _SHOWN} more, in --output json")
    if seen.facts and seen.expectation:
        versions = diagnosis.versions(seen.facts.driver, seen.probes)
        if not any(versions in line for line in lines):
            lines.append(f"driver: {versions}")
    if report["unknown"]:
        lines.append(f"not seen: {', '.join(report['unknown'])}")
    render.report(options.output, report, map(printable, lines))
    return code
