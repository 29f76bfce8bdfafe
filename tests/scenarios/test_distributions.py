"""A kubelet whose runtime is not the host's containerd.service."""

from tests.scenarios.operator import DRA, T4

CONFIG = "/etc/containerd/config.toml"
K3S_SOCKET = "/run/k3s/containerd/containerd.sock"
K3S_CONFIG = "/var/lib/rancher/k3s/agent/etc/containerd/config.toml"


def test_a_distribution_comes_up_behind_the_gate_with_its_own_kubeconfig(boot):
    node = boot(T4, baked=True, distribution="microk8s", control_plane=True)
    unit = "snap.microk8s.daemon-kubelite"
    before, pids = node.read(CONFIG), node.pids("containerd", unit)

    assert node.start(DRA)["warnings"] == []

    assert (node.read(CONFIG), node.pids(*pids)) == (before, pids)
    assert (node.gpus_in_pod("claim"), node.gpus_in_pod("greedy")) == (["/dev/nvidia0"], [])
    assert node.has_condition("GpusAdvertised")
    assert node.doctor()["findings"] == []
    assert "nodeagent-gate.service" in node.show(unit, "Wants")
    assert "nodeagent-gate.service" in node.show(unit, "After")
    assert "add one in /var/" in node.start(DRA | {"toolkit": {"runtimeClass": True}})["warnings"][0]


def test_a_second_containerd_without_cdi_is_named_and_the_hosts_is_never_edited(boot):
    node = boot(T4, baked=True, distribution="rke2", containerd=1, kubelet=False)
    before, pids = node.read(CONFIG), node.pids("containerd")
    node.start()
    node.run("systemctl start rke2-agent")

    error = node.becomes("failed")["error"]

    assert error["code"] == node.preflight_error()["code"] == node.doctor()["findings"][0]["code"] == 94
    assert K3S_SOCKET in error["message"]
    assert "enable_cdi to true in /var/lib/rancher/rke2/" in error["message"]
    node.run(f"sed -i '/sandbox_image/a enable_cdi = true' {K3S_CONFIG.replace('k3s', 'rke2')}")
    node.run("systemctl restart rke2-agent")
    node.becomes("ready")
    assert node.gpus_in_pod() == ["/dev/nvidia0"]
    assert (node.read(CONFIG), node.pids("containerd")) == (before, pids)
