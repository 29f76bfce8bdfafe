"""Compares an output with its golden file, or rewrites the file under `make golden`."""

import difflib
import json
import os
from pathlib import Path

import pytest
import yaml

EXPECTED = Path(__file__).parent / "expected"
FIXTURES = Path(__file__).parent / "fixtures"
_MOST_LINES = 200


def difference(name, text):
    """How `text` differs from the golden file `name`. Empty if it does not."""
    path = EXPECTED / name
    if os.environ.get("NODEAGENT_REWRITE_GOLDEN"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    pinned = path.read_text(encoding="utf-8")
    if text == pinned:
        return ""
    lines = difflib.unified_diff(pinned.splitlines(True), text.splitlines(True), name, "now")
    return "".join(list(lines)[:_MOST_LINES])


def assert_pinned(texts):
    """Fail unless each of `texts`, by its file's name, is as pinned. Every difference is shown."""
    differences = "".join(difference(name, text) for name, text in texts.items())
    if differences:
        pytest.fail(f"{differences}\nIf the change is meant, run `make golden`.", pytrace=False)


def as_json(document):
    return json.dumps(document, indent=2, ensure_ascii=False) + "\n"


class _BlockDumper(yaml.SafeDumper):
    """Writes a text of many lines as those lines, so that a diff shows which has changed."""

    def represent_text(self, text):
        return self.represent_scalar("tag:yaml.org,2002:str", text, style="|" if "\n" in text else None)


_BlockDumper.add_representer(str, _BlockDumper.represent_text)


def as_yaml(document):
    return yaml.dump(document, Dumper=_BlockDumper, sort_keys=False, allow_unicode=True, width=1000)
