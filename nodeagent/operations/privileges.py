"""Apart from `control`, because the daemon must not import pystemd before it has prepared that."""

import os

from nodeagent.model.errors import Cause, Failure


def require_root(command: str, deed: str = "changes this machine") -> None:
    if os.geteuid():
        raise Failure(Cause.NOT_ROOT, f"{command} {deed}")
