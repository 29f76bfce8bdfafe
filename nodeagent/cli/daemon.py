import os
from argparse import Namespace

from nodeagent.errors import Cause, Failure


def run(options: Namespace) -> int:
    if os.geteuid():
        raise Failure(Cause.NOT_ROOT, "the daemon installs and loads drivers")
    from nodeagent.daemon.loop import serve

    return serve()
