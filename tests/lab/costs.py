"""`pytest --costs N` lists the N tests that took the most CPU, their guests' included."""

import os

import pytest

from .guest import Guest


def pytest_addoption(parser):
    parser.addoption("--costs", type=int, default=0, metavar="N", help="show the N costliest tests")


def cpu_seconds() -> float:
    """Commands that a test runs in a guest are children of this process, outside the guest's cgroup."""
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system + Guest.cpu_seconds


@pytest.fixture(autouse=True)
def _record_cost(request):
    before = cpu_seconds()
    yield
    request.node.user_properties.append(("cpu_seconds", round(cpu_seconds() - before, 2)))


def pytest_terminal_summary(terminalreporter, config):
    if not (count := config.getoption("costs")):
        return
    costs = {}
    for reports in terminalreporter.stats.values():
        for report in reports:
            if getattr(report, "when", None) == "teardown":
                costs[report.nodeid] = dict(report.user_properties).get("cpu_seconds", 0)
    terminalreporter.section(f"the costliest tests, of {sum(costs.values()):.0f} s of CPU in all")
    for test in sorted(costs, key=costs.get, reverse=True)[:count]:
        terminalreporter.line(f"{costs[test]:6.1f} s  {test}")
