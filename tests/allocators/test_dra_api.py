"""DRA on a cluster that does not serve it."""

from types import SimpleNamespace

import pytest

from nodeagent.allocators import exclusive, switch
from nodeagent.kube import kubelet
from nodeagent.kube.plugins import DEVICE_PLUGIN, DRA_DRIVER
from nodeagent.model.errors import Failure
from nodeagent.nvidia.host import Host
from tests.machines import T4, machine, planned
from tests.plan.test_features import before

DRA = {"draDriver": {"gpus": {"enabled": True}}}


@pytest.mark.parametrize(("old", "severity"), [(DEVICE_PLUGIN, "pending"), (None, "error")])
def test_it_is_only_a_pending_change_where_the_old_allocator_can_stay(
    web, kubeconfig, monkeypatch, old, severity
):
    web.answers = [(404, {})]
    monkeypatch.setattr(kubelet, "find", lambda: SimpleNamespace(kubeconfig=lambda settings: kubeconfig()))
    monkeypatch.setattr(exclusive, "predecessor", lambda running, plugin: old)
    facts = machine(T4, last_allocator=old and old.unit)
    steps = planned(facts, DRA).steps
    [step] = [step for step in steps if step.id == "dra-api"]
    host = Host()

    with pytest.raises(Failure) as caught:
        step.check(host)

    assert (caught.value.cause.code, caught.value.severity) == (97, severity)
    assert switch.obstacle(host, DRA_DRIVER) is (caught.value if old else None)


def test_the_dra_driver_takes_over_only_once_the_api_has_been_asked():
    plan = planned(machine(T4, last_allocator=DEVICE_PLUGIN.unit), DRA)

    assert "dra-api" in before(plan, "dra-driver")
