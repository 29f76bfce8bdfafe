"""A change of layout that waits is pending only on a node that goes on serving."""

from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from nodeagent.features.mig import partition
from nodeagent.kube.distributions import flex
from nodeagent.model.errors import Cause, Failure
from nodeagent.nvidia import cuda
from nodeagent.nvidia.host import Host
from nodeagent.system import identity
from nodeagent.system.stored import state
from tests.gpus import h200s
from tests.machines import configured

WHOLE = h200s([], [])
MODE_PENDING = h200s([], [], mig_pending=True)
HALF_MADE = replace(WHOLE, gpus=h200s([], [], mig=True, mig_pending=True).gpus)
IMPOSSIBLE, SLICED = {"profile": "1g.10gb"}, {"profile": "MIG1g"}


@pytest.fixture
def verdict(monkeypatch):
    def verdict(survey, layout, *, users=(), own_plugin=True, has_worked=True, automatic=False):
        config = configured({"mig": layout, "reboot": {"automatic": automatic}})
        monkeypatch.setattr(partition, "_users", lambda gpus: list(users))
        monkeypatch.setattr(partition, "_allocator_units", lambda: ["plugin"] if own_plugin else [])
        monkeypatch.setattr(cuda, "has_worked", lambda: has_worked)
        monkeypatch.setattr(flex, "running", list)
        monkeypatch.setattr(state, "load", lambda: state.State(mig_reboots=(identity.boot_id(),)))
        step = partition.MigLayout(
            id="mig", summary="", mig=config.mig, reboot=config.reboot, kubelet=config.kubelet, nvml_seconds=1
        )
        try:
            found = step.check(Host(nvml=SimpleNamespace(survey=lambda seconds: survey)))
        except Failure as failure:
            return failure.cause, failure.severity
        return (found.then.cause, found.then.severity) if hasattr(found, "then") else "applies"

    return verdict


@pytest.mark.parametrize(
    ("survey", "layout", "node", "expected"),
    [
        (WHOLE, IMPOSSIBLE, {}, (Cause.IMPOSSIBLE_MIG, "pending")),
        (WHOLE, IMPOSSIBLE, {"own_plugin": False}, (Cause.IMPOSSIBLE_MIG, "pending")),
        (WHOLE, IMPOSSIBLE, {"own_plugin": False, "has_worked": False}, (Cause.IMPOSSIBLE_MIG, "error")),
        (HALF_MADE, IMPOSSIBLE, {}, (Cause.IMPOSSIBLE_MIG, "error")),
        (WHOLE, SLICED, {"users": ["pod a"]}, (Cause.GPUS_BUSY, "pending")),
        (HALF_MADE, SLICED, {"users": ["pod a"]}, (Cause.GPUS_BUSY, "degraded")),
        (MODE_PENDING, SLICED, {"users": ["pod a"]}, (Cause.REBOOT_REQUIRED, "pending")),
        (MODE_PENDING, SLICED, {}, (Cause.REBOOT_REQUIRED, "pending")),
        (MODE_PENDING, SLICED, {"automatic": True}, "applies"),
        (MODE_PENDING, SLICED, {"own_plugin": False}, "applies"),
    ],
)
def test_the_verdict_on_a_layout_that_is_not_in_force(verdict, survey, layout, node, expected):
    assert verdict(survey, layout, **node) == expected
