import os

import pytest
from hypothesis import settings

from tests.lab import why_not

pytest_plugins = ["tests.lab.costs", "tests.web"]

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("quick")


def pytest_configure(config):
    config.addinivalue_line("markers", "long: takes over a minute, and so must start early")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Starts the longest tests first, so that the short ones keep every core busy to the end."""

    def rank(item):
        return [item.get_closest_marker(name) is None for name in ("long", "dist", "lab")]

    items.sort(key=rank)


def pytest_runtest_setup(item):
    # The packages' checks install lintian and rpmlint, so they need the lab's root too.
    if {"lab", "dist"} & {marker.name for marker in item.iter_markers()} and (reason := why_not()):
        if os.environ.get("CI"):
            pytest.fail(f"CI must run the lab, but {reason}", pytrace=False)
        pytest.skip(reason)


def pytest_terminal_summary(terminalreporter):
    skipped = [
        report
        for report in terminalreporter.stats.get("skipped", [])
        if {"lab", "dist"} & set(report.keywords)
    ]
    if skipped:
        terminalreporter.section(f"{len(skipped)} LAB TESTS DID NOT RUN", "!", red=True, bold=True)
        terminalreporter.line(
            f"Nothing was tested on real systemd or kubelet, because {why_not()}.", red=True
        )
