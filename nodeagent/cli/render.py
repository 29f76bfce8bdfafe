"""Text and JSON for people and for scripts. Reports go to stdout; progress and errors go to stderr."""

import io
import json
import os
import sys
from collections.abc import Iterable
from typing import TextIO

from nodeagent.model.errors import Cause, ErrorDocument
from nodeagent.model.status import StepStatus
from nodeagent.model.terminal import say

# Each state's sign, and the ANSI code of its colour.
_MARKS = {
    "done": ("✓", 32),
    "running": ("…", 36),
    "waiting": ("…", 36),
    "pending": ("·", 2),
    "warning": ("!", 33),
    "degraded": ("!", 33),
    "failed": ("✗", 31),
}


def tolerate_any_terminal() -> None:
    """Has a character that the terminal's encoding lacks replaced, where it would raise."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")


def is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def mark(state: str, stream: TextIO) -> str:
    sign, colour = _MARKS[state]
    if is_terminal(stream) and not os.environ.get("NO_COLOR"):
        return f"\x1b[{colour}m{sign}\x1b[0m"
    return sign


def step_line(step: StepStatus, stream: TextIO) -> str:
    took = f"{step['seconds']:.1f} s" if step["state"] == "done" else ""
    message = f"E{step['error']['code']} {step['message']}" if step["error"] else step["message"]
    return f"  {mark(step['state'], stream)} {step['summary']:<22}{took:>8}  {message}".rstrip()


def report(output: str, document: object, lines: Iterable[str]) -> None:
    """Prints the document if `output` is "json", and otherwise the lines."""
    print(json.dumps(document, indent=2) if output == "json" else "\n".join(lines))


def error_lines(error: ErrorDocument) -> list[str]:
    meaning = next((cause.meaning for cause in Cause if cause.label == error["name"]), error["name"])
    evidence = [f"  {line}" for line in error["message"].split("\n")]
    return [f"E{error['code']} {meaning}", *evidence, f"  next: {error['remedy']}"]


def failure(error: ErrorDocument, as_json: bool) -> int:
    """Prints the error, and returns its code as the exit status."""
    if as_json:
        print(json.dumps({"error": error}, indent=2))
    say("\n".join(error_lines(error)))
    return error["code"]
