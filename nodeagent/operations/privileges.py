"""The check for root.

It is apart from `control`, which imports pystemd: the daemon must prepare that import first.
"""

import os

from nodeagent.model.errors import Cause, Failure


def require_root(command: str, deed: str = "changes this machine") -> None:
    if os.geteuid():
        raise Failure(Cause.NOT_ROOT, f"{command} {deed}")
