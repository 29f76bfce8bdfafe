"""Repairs, their limit, the pause, and the metrics."""

import subprocess

import pytest

from tests.lab import image
from tests.scenarios.operator import NC_H100, PLUGIN_UNIT

DROP_IN = f"/etc/systemd/system/{PLUGIN_UNIT}.service.d/90-nodeagent.conf"
SOCKET = "/var/lib/kubelet/device-plugins/nvidia-gpu.sock"
SPEC = "/var/run/cdi/nvidia.yaml"
# The harm, the step that mends it, and the proof.
HARMS = [
    (f"systemctl stop {PLUGIN_UNIT}", "device-plugin", f"test -S {SOCKET}"),
    (f"rm {SOCKET}", "device-plugin", f"test -S {SOCKET}"),
    (f"rm -r {DROP_IN.rpartition('/')[0]}", "device-plugin", f"test -s {DROP_IN}"),
    ("systemctl stop nvidia-persistenced", "persistence", "systemctl is-active nvidia-persistenced"),
    ("modprobe -r nvidia_peermem", "extra-drivers", "test -d /sys/module/nvidia_peermem"),
    (f"sed -i 's/so.580/so.570/' {SPEC}", "cdi", f"! grep so.570 {SPEC}"),
]


def repairs(node, step):
    return node.journal(f"-p warning -o cat NODEAGENT_STEP={step}").count("repairing: ")


def a_plugin_stopped_soon_after_kubelets_start_is_counted_though_systemd_has_forgotten_it(node):
    node.run("systemctl kill --kill-whom=main -s STOP nodeagent")
    node.run(f"systemctl stop {PLUGIN_UNIT}")
    node.until(f"systemctl show -P InactiveExitTimestampMonotonic {PLUGIN_UNIT} | grep -x 0", 5)

    node.run("systemctl kill --kill-whom=main -s CONT nodeagent")

    node.until(f"test -S {SOCKET}", 20)
    assert repairs(node, "device-plugin") == 1
    node.run("nodeagent wait --for ready")


def a_repair_that_keeps_recurring_is_a_fault_and_slows_down(node):
    stop = "systemctl stop nvidia-persistenced"

    for _ in range(5):
        node.run(stop, check=False)
        node.until("systemctl is-active nvidia-persistenced")
        node.until("nodeagent status | grep -E '^(ready|degraded)'")

    assert node.becomes("degraded")["error"]["code"] == 249
    node.run(f"{stop}; sleep 3")
    assert node.show("nvidia-persistenced", "ActiveState") == "inactive"
    assert node.run("nodeagent wait --for ready", check=False).returncode == 249
    assert node.start()["state"] == "ready"


def each_harm_is_repaired_and_counted(node):
    for harm, step, proof in HARMS:
        before = repairs(node, step)
        node.run(harm)
        node.until(proof, 20)
        node.run("nodeagent wait --for ready")
        assert repairs(node, step) == before + 1, harm

    node.until("""grep 'repairs_total{step="device-plugin"} 4' /run/nodeagent/nodeagent.prom""")
    metrics = node.read("/run/nodeagent/nodeagent.prom")
    subprocess.run([image.promtool(), "check", "metrics"], input=metrics, text=True, check=True)
    assert 'nodeagent_gpus{source="pci"} 2' in metrics
    assert "H100" in node.run_gpu_pod()


def a_pause_holds_repairs_also_across_a_reboot_and_ends_by_command_or_by_time(node):
    node.run(f"nodeagent pause && systemctl stop {PLUGIN_UNIT} && sleep 2")
    node.until_status(lambda status: status["conditions"][0]["status"] == "False")

    assert (node.status()["state"], node.show(PLUGIN_UNIT, "ActiveState")) == ("paused", "inactive")
    node.refused(code=250)
    node.reboot()
    node.until("systemctl is-active kubelet")
    assert (node.status()["state"], node.show(PLUGIN_UNIT, "ActiveState")) == ("paused", "inactive")
    node.run("nodeagent resume && nodeagent wait --for ready")
    node.run(f"nodeagent pause --for 2s && systemctl stop {PLUGIN_UNIT}")
    assert node.becomes("ready")


@pytest.mark.long
def test_harms_are_repaired_and_counted_up_to_a_limit_and_never_in_a_pause(boot):
    node = boot(NC_H100, baked=True)
    node.start({"driver": {"rdma": {"enabled": True}}})

    a_plugin_stopped_soon_after_kubelets_start_is_counted_though_systemd_has_forgotten_it(node)
    a_repair_that_keeps_recurring_is_a_fault_and_slows_down(node)
    each_harm_is_repaired_and_counted(node)
    a_pause_holds_repairs_also_across_a_reboot_and_ends_by_command_or_by_time(node)
