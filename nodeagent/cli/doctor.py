import os
from argparse import Namespace

from nodeagent.cli import render
from nodeagent.health.findings import Finding
from nodeagent.model import terminal
from nodeagent.model.errors import Cause, Failure, printable
from nodeagent.operations.doctor import diagnosis
from nodeagent.operations.doctor.diagnosis import document
from nodeagent.operations.doctor.observing import observe
from nodeagent.system import files

_SHOWN = 20


def _lines(finding: Finding) -> list[str]:
    cause = finding.cause
    if finding.severity == "info":
        return [f"note: {cause.meaning}: {finding.message}"]
    lines = [finding.message, *finding.evidence[:8], *(f"so: {text}" for text in finding.consequences)]
    head = f"E{cause.code} {cause.meaning}"
    if finding.severity == "warning":
        head = f"warning: {head}"
    return [head, *(f"  {line}" for line in lines), f"  next: {cause.remedy}"]


def run(options: Namespace) -> int:
    if options.root and not options.root.is_dir():
        raise Failure(Cause.USAGE, f"--root {options.root} is not a directory")
    root = options.root.resolve() if options.root else None if options.kernel_log else files.ROOT
    if root == files.ROOT and os.geteuid():
        terminal.say("warning: without root, kubelet is not asked which GPUs it has")
    seen = observe(root, options.kernel_log, max(options.timeout, 0.1), try_cuda=True)
    findings = diagnosis.diagnose(seen)
    report = document(seen, findings)
    code = next((each.cause.code for each in findings if each.severity == "error"), 0)
    lines = (
        [] if code else ["no fault found" if report["healthy"] else "no fault found, but too little is known"]
    )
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
