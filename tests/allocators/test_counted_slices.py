"""Somebody else's plugin may go on offering the slices of an earlier layout."""

from types import SimpleNamespace

import pytest

from nodeagent.allocators import foreign
from nodeagent.engine.step import Fine
from nodeagent.kube import kubelet
from tests.gpus import h200s
from tests.machines import H100, machine, planned

SLICED = h200s(["7g.141gb"], ["7g.141gb"])


@pytest.fixture
def verdict(monkeypatch):
    def verdict(listed):
        monkeypatch.setattr(kubelet, "find", lambda: SimpleNamespace(allocatable=lambda: listed))
        monkeypatch.setattr(foreign, "_silence", lambda running: None)
        monkeypatch.setattr(foreign, "_unserved_variable", lambda running, wishes: None)
        steps = planned(machine(H100, H100), {"devicePlugin": {"enabled": False}}).steps
        [step] = [step for step in steps if step.id == "gpus-listed"]
        nvml = SimpleNamespace(survey_with=lambda *_: SLICED)
        return step.check(SimpleNamespace(nvml=nvml, kernel_log=SimpleNamespace(seen=dict)))

    return verdict


def test_the_slices_that_are_there_count(verdict):
    found = verdict({"MIG-0-0", "MIG-1-0"})

    assert (type(found), found.message) == (Fine, "kubelet lists 2 of 2 GPUs, with 2 MIG slices")


def test_slices_that_are_gone_do_not_count(verdict):
    failure = verdict({"MIG-a", "MIG-b", "MIG-c", "MIG-d"}).then

    assert (failure.severity, "4 devices that are gone" in failure.message) == ("error", True)
