"""How a kubelet that runs is told from its process."""

import pytest

from nodeagent.kube import kubelet_startup
from nodeagent.system import processes
from nodeagent.system.units import unit_commands
from nodeagent.system.units.machines import HOST
from nodeagent.system.units.unit_commands import Command


@pytest.mark.parametrize(
    ("name", "unit", "distribution", "kubeconfig"),
    [
        ("k3s-agent", "k3s-agent.service", "k3s", "/var/lib/rancher/k3s/agent/kubelet.kubeconfig"),
        ("k3s-server", "k3s.service", "k3s", "/var/lib/rancher/k3s/agent/kubelet.kubeconfig"),
        ("kubelet", "rke2-agent.service", "RKE2", "/own"),
        ("kubelet", "kubelet.service", "kubelet", "/own"),
    ],
)
def test_a_kubelet_that_is_built_into_k3s_has_the_flags_that_k3s_gives_it(
    monkeypatch, name, unit, distribution, kubeconfig
):
    monkeypatch.setattr(processes, "name", lambda _: name)
    monkeypatch.setattr(processes, "unit_of", lambda _: unit)
    monkeypatch.setattr(processes, "words", lambda _: [name, "--kubeconfig=/own"])
    monkeypatch.setattr(unit_commands, "of", lambda _: Command(["k3s", "--config=/nonexistent"], {}))

    startup = kubelet_startup.of_process.__wrapped__(1, HOST)  # Past its cache.

    assert (startup.distribution.name, startup.unit) == (distribution, unit)
    assert startup.flag("--kubeconfig") == kubeconfig
