"""What the compute-domain plugin needs of the host."""

import pytest

from nodeagent.model.errors import Failure
from nodeagent.nvidia.host import Host
from nodeagent.system import device_nodes
from tests.machines import T4, machine, planned


def test_a_host_with_no_imex_channels_is_only_warned_and_the_plugin_not_started(monkeypatch, tmp_path):
    domains = {"enabled": True, "kubeconfig": f"{tmp_path}/kubeconfig"}
    steps = planned(machine(T4), {"draDriver": {"computeDomains": domains}}).steps
    [step] = [each for each in steps if each.id == "compute-domains"]
    monkeypatch.setattr(device_nodes, "major_of", lambda _: None)

    with pytest.raises(Failure) as raised:
        step.check(Host())

    assert (raised.value.cause.code, raised.value.severity) == (114, "warning")
