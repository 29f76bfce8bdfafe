import sys
from argparse import Namespace

from nodeagent import __version__
from nodeagent.cli import render


def run(options: Namespace) -> int:
    document = {"version": __version__, "python": sys.version.split()[0]}
    render.report(options.output, document, [f"nodeagent {__version__}"])
    return 0
