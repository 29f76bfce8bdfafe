from argparse import Namespace

from nodeagent.cli.follow import conclude, follow


def run(options: Namespace) -> int:
    return conclude(follow(options.milestone, options.timeout), options.milestone, options.output)
