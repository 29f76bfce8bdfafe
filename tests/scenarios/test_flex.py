"""AKS Flex Node, with kubelet in a real nested machine."""

from tests.scenarios.operator import DRA, NC_H100, T4


def serves_from(node, machine):
    node.until(f"nodeagent status | grep '{machine} has the GPUs' && nodeagent status | grep ^ready", 90)


def test_the_node_is_ready_in_the_machine_in_its_twin_and_after_a_reboot(boot):
    node = boot(NC_H100, flex=True, control_plane=True)
    containerd = node.read("/etc/containerd/config.toml"), node.pids("containerd")

    node.run("nodeagent start && aks-flex-node preflight && aks-flex-node start")

    serves_from(node, "kube1")
    assert "H100" in node.run_gpu_pod()
    node.has_condition("GpusAdvertised")  # Through the exec plugin, which works only in the machine.
    node.run("aks-flex-node upgrade")
    serves_from(node, "kube2")
    assert "H100" in node.run_gpu_pod()
    assert (node.read("/etc/containerd/config.toml"), node.pids("containerd")) == containerd

    node.reboot()
    serves_from(node, "kube2")
    assert node.show("systemd-nspawn@kube2", "NRestarts") == "0"
    assert "stays while kube2 runs" in node.refused({"mig": {"profile": "MIG3g"}}, code=246)
    assert "H100" in node.run_gpu_pod()


def test_a_machine_that_was_built_too_early_needs_rebuilding_and_then_gets_the_dra_driver(boot):
    node = boot(T4, flex=True, control_plane=True)
    node.run("aks-flex-node start --certificates")

    assert "kube1 was built without the GPUs" in node.refused(DRA, code=246)

    node.run("aks-flex-node upgrade")
    serves_from(node, "kube2")
    assert "T4" in node.run_claim_pod()
    node.fault("dra")
    node.run("systemctl -M kube2 stop dra-driver-nvidia-gpu")
    assert "the lab injected" in node.becomes("failed")["error"]["message"]
    node.lift("dra")
    node.start()
    assert "built with driver 580." in node.refused(DRA | {"driver": {"version": "595"}}, code=246)
