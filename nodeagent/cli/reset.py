from argparse import Namespace

from nodeagent.cli import render
from nodeagent.operations.reset import reset


def run(options: Namespace) -> int:
    left = reset(options.keep_driver)
    lines = [*(f"left: {text}" for text in left), "the agent is reset, and stopped"]
    render.report(options.output, {"keptDriver": options.keep_driver, "left": left}, lines)
    return 0
