"""A line for the person who runs a command."""

import sys

from nodeagent.model.errors import printable


def say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
