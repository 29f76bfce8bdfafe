import gc
import sys
from argparse import Namespace
from importlib.util import find_spec, module_from_spec

from nodeagent.cli.privileges import require_root

# Their __init__ modules only gather every part of the library, lxml and SQLite among them: 12 MB in all.
_IMPORTED_BY_PART = ("pystemd", "pystemd.systemd1", "pyroute2")


def run(options: Namespace) -> int:
    require_root("the daemon", "installs and loads drivers")
    for name in _IMPORTED_BY_PART:
        if spec := find_spec(name):
            sys.modules.setdefault(name, module_from_spec(spec))
    gc.disable()  # Imports leave no garbage, and collecting is a tenth of their time.
    from nodeagent.daemon.loop import serve

    gc.freeze()
    gc.enable()
    return serve()
