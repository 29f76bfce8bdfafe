"""Each kind of machine ends with the right driver."""

import json

import pytest

from tests.scenarios.operator import DRA, DRA_UNIT, NC_H100, PLUGIN_UNIT, T4, V100
from tests.scenarios.test_service import FILES

FABRIC_MANAGER = "nvidia-fabricmanager"
UNITS = ("kubelet", "containerd", "nodeagent", PLUGIN_UNIT, FABRIC_MANAGER, "nvidia-persistenced")


def module_of(node):
    return "open" if "Open Kernel Module" in node.read("/proc/driver/nvidia/version") else "proprietary"


def monotonic(node, unit, event):
    return int(node.show(unit, f"{event}TimestampMonotonic"))


def a_reboot_comes_back_by_itself_with_the_driver_before_kubelet(node):
    node.delay("fabric", 3)

    node.reboot()

    node.run("nodeagent wait --for ready --timeout 90")
    ready = json.loads(node.journal("-b -u nodeagent -g 'the driver is ready' -o json").splitlines()[-1])
    assert int(ready["__MONOTONIC_TIMESTAMP"]) < monotonic(node, "kubelet", "InactiveExit")
    assert "H100" in node.run_gpu_pod()
    assert node.show("kubelet", "NRestarts") == "0"
    assert node.out("systemctl is-system-running --wait") == "running"
    assert len(node.calls("cuInit")) == 2
    assert node.journal("-t nodeagent -p warning -o cat | grep -v ^vm-size") == ""


def the_dra_driver_serves_a_pod_with_a_claim(node):
    status = node.start(DRA)

    assert (status["state"], status["gpus"]["advertised"]) == ("ready", 8)
    assert "H100" in node.run_claim_pod()
    assert node.show(DRA_UNIT, "Requires").count("kubelet") == 0


@pytest.mark.long
def test_an_h100_node_goes_from_bare_to_a_pod_with_its_gpu(boot):
    node = boot(control_plane=True)
    kubelet = node.pids("kubelet")

    status = node.start()

    assert status["state"] == "ready"
    assert status["gpus"] == {"expected": 8, "pci": 8, "driver": 8, "advertised": 8}
    assert (status["versions"]["kernel"], all(status["versions"].values())) == (node.out("uname -r"), True)
    assert module_of(node) == "open"
    assert node.has_allocatable(8)
    assert "H100" in node.run_gpu_pod()
    assert node.pids("kubelet") == kubelet
    assert node.out("systemctl --failed --no-legend") == ""
    assert node.out(f"systemctl is-enabled {PLUGIN_UNIT}") == "disabled"
    assert len(node.calls("cuInit")) == 1

    a_reboot_comes_back_by_itself_with_the_driver_before_kubelet(node)
    the_dra_driver_serves_a_pod_with_a_claim(node)


def test_a_host_with_no_gpu_is_left_as_it_is(boot):
    node = boot("Standard_D4s_v5", kubernetes=False)
    fingerprint = "cat /var/lib/dpkg/status /etc/containerd/config.toml /etc/modprobe.d/* | md5sum"
    before = node.out(fingerprint), node.pids("containerd")

    assert node.start()["state"] == "no-gpu"

    assert (node.out(fingerprint), node.pids("containerd")) == before
    assert node.run("nodeagent wait --for ready --timeout 5").returncode == 0


def test_the_open_module_is_refused_for_a_v100_before_anything_changes(boot):
    node = boot(V100, kubernetes=False)

    message = node.refused({"driver": {"flavor": "open"}}, code=19)

    assert "V100 (Volta) cannot run the open module" in message
    assert node.out("ls /etc/nodeagent/config.json /etc/systemd/system/nodeagent*") == ""


def a_missing_gpu_degrades_the_node_and_stops_nothing(node):
    message = node.refused({"timeouts": {"gpuSeconds": 1}}, code=40)

    status = node.status()
    assert "promises 2, and the PCI bus has 1" in message
    assert (status["state"], status["conditions"][0]["status"]) == ("degraded", "False")
    assert status["gpus"] == {"expected": 2, "pci": 1, "driver": 1, "advertised": 1}
    assert "H100" in node.run_gpu_pod()


def a_gpu_that_appears_bound_to_vfio_is_named_and_left_alone(node):
    node.write("/var/lib/lab/bound/0002:00:00.0", "vfio-pci\n")

    node.run("lab gpus 2")

    node.becomes("ready")
    status = node.start()
    assert (status["state"], status["gpus"]["advertised"]) == ("ready", 1)
    assert "0002:00:00.0 is bound to vfio-pci" in status["warnings"][0]
    assert node.out("readlink /sys/bus/pci/devices/0002:00:00.0/driver").endswith("vfio-pci")


def test_gpus_are_waited_for_and_those_that_come_are_served(boot):
    node = boot(NC_H100, gpus=0, baked=True)
    node.start(None, "--wait=none")
    node.becomes("waiting: waiting for GPUs")

    node.run("lab gpus 1")

    node.until_status(lambda status: "the PCI bus has 1" in status["conditions"][0]["message"])
    a_missing_gpu_degrades_the_node_and_stops_nothing(node)
    a_gpu_that_appears_bound_to_vfio_is_named_and_left_alone(node)


def test_on_bare_metal_a_busy_nouveau_asks_for_a_reboot_and_stays_out_after_it(boot):
    node = boot(T4, azure=False, nouveau=True, kubernetes=False)
    node.fault("nouveau-busy")
    assert "nouveau owns 0001:00:00.0" in node.refused(code=17)
    assert node.status()["state"] == "reboot-required"

    node.reboot()

    node.run("nodeagent wait --for driver --timeout 60")
    assert "nouveau owns 0001" not in node.journal("-b -u nodeagent")
    assert len(node.calls("update-initramfs")) == 1
    status = node.status()
    assert (status["sku"], "vm-size" in [step["id"] for step in status["steps"]]) == (None, False)


def a_second_start_and_a_restarted_agent_write_reload_and_restart_nothing(node, config):
    def snapshot():
        work = [
            len(node.calls(name)) for name in ("archive", "imds", "postinst", "nvidia-ctk cdi", "modprobe")
        ]
        return node.out(FILES), node.journal("_PID=1 -o cat -g Reload"), work

    before, pids = snapshot(), node.pids(*UNITS)

    assert node.start(config)["state"] == "ready"
    assert node.start()["state"] == "ready"
    assert (snapshot(), node.pids(*UNITS)) == (before, pids)

    node.run("systemctl restart nodeagent; nodeagent wait --for ready --timeout 60")
    del pids["nodeagent"]
    assert (snapshot(), node.pids(*pids)) == (before, pids)


def a_killed_daemon_is_never_shown_as_ready_and_stopping_it_stops_nothing(node):
    pids = node.pids(*(unit for unit in UNITS if unit != "nodeagent"))
    node.write("/run/systemd/system/nodeagent.service.d/x.conf", "[Service]\nRestart=no\n")

    node.run("systemctl daemon-reload; systemctl kill -s KILL nodeagent")

    assert node.becomes("stopped")["conditions"][0]["status"] == "Unknown"
    assert node.run("nodeagent wait --for ready", check=False).returncode == 105
    assert node.pids(*pids) == pids


@pytest.mark.long
def test_b200_on_ubuntu_22_04_gets_fabric_manager_and_its_subnet_manager_and_is_then_left_alone(boot):
    node = boot("Standard_ND128isr_B200_v6", os="ubuntu-22.04")
    node.delay("fabric", 2)
    config = {"driver": {"version": 580}}

    status = node.start(config)

    assert (status["state"], status["gpus"]["advertised"]) == ("ready", 8)
    assert (module_of(node), status["versions"]["driver"][:3]) == ("open", "580")
    assert node.show(FABRIC_MANAGER, "ActiveState") == "active"
    assert node.version_of("nvlsm")
    assert node.run("ls /sys/module/ib_umad /sys/module/mlx5_ib").returncode == 0
    assert "all 8 GPUs have joined the fabric" in node.journal()

    a_second_start_and_a_restarted_agent_write_reload_and_restart_nothing(node, config)
    a_killed_daemon_is_never_shown_as_ready_and_stopping_it_stops_nothing(node)
    assert "GPU 0" in node.run_gpu_pod()
