import json
import sys

import pytest

from nodeagent.cli import main


@pytest.fixture
def doctor(monkeypatch, capsys):
    """Runs `nodeagent doctor`, and returns its exit status and its JSON."""

    def doctor(*words):
        monkeypatch.setattr(sys, "argv", ["nodeagent", "doctor", *map(str, words), "-ojson"])
        return main(), json.loads(capsys.readouterr().out)

    return doctor
