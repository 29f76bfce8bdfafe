"""Writes the journal catalog and the errors page from the error table."""

import textwrap
from pathlib import Path

from nodeagent.model.errors import causes

ROOT = Path(__file__).resolve().parent.parent
INTRODUCTION = """\
# Errors

A command that fails exits with the error's number. The daemon records it in `nodeagent status` and the
journal, and stays up. `nodeagent explain 86` and `journalctl -xu nodeagent` show the text below.

A number never changes its meaning. Causes with a like remedy share a number, and the name tells them apart.
4, 9, 10, 34, 83 to 87, 99, 123, 129 and those above 200 mean what they do in AgentBaker.

<!-- Written by `make generate` from nodeagent/errors.py. -->

| Number | Name | Meaning | What to do |
|---|---|---|---|
"""


def catalog() -> str:
    entries = [
        f"-- {cause.message_id}\nSubject: E{cause.code} {cause.meaning}\nDefined-By: nodeagent\n\n"
        f"{textwrap.fill(cause.remedy, 76, break_on_hyphens=False)}\n"
        for cause in causes()
    ]
    return "\n".join(["# Written by `make generate` from nodeagent/errors.py.\n", *entries])


def page() -> str:
    rows = [f"| {cause.code} | `{cause.label}` | {cause.meaning} | {cause.remedy} |\n" for cause in causes()]
    return INTRODUCTION + "".join(rows)


FILES = {ROOT / "units/nodeagent.catalog": catalog, ROOT / "docs/errors.md": page}

if __name__ == "__main__":
    for path, render in FILES.items():
        path.write_text(render(), encoding="utf-8")
