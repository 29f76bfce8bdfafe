"""Each kind of machine ends with the right driver."""

import json

from tests.scenarios.operator import DRA, DRA_UNIT, NC_A100, ND_A100, PLUGIN_UNIT, T4, V100

FABRIC_MANAGER = "nvidia-fabricmanager"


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


def test_an_h100_node_with_dra_runs_a_pod_with_a_claim(boot):
    node = boot(control_plane=True)

    status = node.start(DRA)

    assert (status["state"], status["gpus"]["advertised"]) == ("ready", 8)
    assert "H100" in node.run_claim_pod()
    assert node.show(DRA_UNIT, "Requires").count("kubelet") == 0
    assert node.version_of(PLUGIN_UNIT) == ""


def test_an_a100_node_on_ubuntu_22_04_gets_its_driver_and_runs_a_pod(boot):
    node = boot(ND_A100, os="ubuntu-22.04")

    status = node.start()

    assert (status["state"], status["gpus"]["advertised"]) == ("ready", 8)
    assert (module_of(node), status["versions"]["driver"][:3]) == ("open", "580")
    assert node.show(FABRIC_MANAGER, "ActiveState") == "active"
    assert "GPU 0" in node.run_gpu_pod()


def test_bare_metal_works_from_pci_alone(boot):
    node = boot(azure=False)

    status = node.start()

    assert (status["state"], status["sku"]) == ("ready", None)
    assert node.show(FABRIC_MANAGER, "ActiveState") == "active"
    assert "vm-size" not in [step["id"] for step in status["steps"]]


def test_a_host_with_no_gpu_is_left_as_it_is(boot):
    node = boot("Standard_D4s_v5", kubernetes=False)
    fingerprint = "cat /var/lib/dpkg/status /etc/containerd/config.toml /etc/modprobe.d/* | md5sum"
    before = node.out(fingerprint), node.pids("containerd")

    assert node.start()["state"] == "no-gpu"

    assert (node.out(fingerprint), node.pids("containerd")) == before
    assert node.run("nodeagent wait --for ready --timeout 5").returncode == 0


def test_a_working_driver_is_adopted_untouched_although_the_tables_prefer_another(boot):
    node = boot(preinstalled="proprietary")
    daemons = node.pids(FABRIC_MANAGER, "nvidia-persistenced")

    status = node.start()

    assert (status["state"], status["versions"]["driver"]) == ("ready", "580.126.20")
    assert module_of(node) == "proprietary"
    assert node.pids(FABRIC_MANAGER, "nvidia-persistenced") == daemons
    assert node.out("apt-mark showhold; ls /etc/modprobe.d | grep nodeagent") == ""
    assert "H100" in node.run_gpu_pod()


def test_the_open_module_is_refused_for_a_v100_before_anything_changes(boot):
    node = boot(V100, kubernetes=False)

    message = node.refused({"driver": {"flavor": "open"}}, code=19)

    assert "V100 (Volta) cannot run the open module" in message
    assert node.out("ls /etc/nodeagent/config.json /etc/systemd/system/nodeagent*") == ""


def test_a_missing_gpu_degrades_the_node_and_stops_nothing(boot):
    node = boot(NC_A100, gpus=3, baked=True)

    message = node.refused({"timeouts": {"gpuSeconds": 1}}, code=40)

    status = node.status()
    assert "promises 4, and the PCI bus has 3" in message
    assert (status["state"], status["conditions"][0]["status"]) == ("degraded", "False")
    assert status["gpus"] == {"expected": 4, "pci": 3, "driver": 3, "advertised": 3}
    assert "A100" in node.run_gpu_pod()


def test_bare_metal_compares_its_gpus_with_an_earlier_boot(boot):
    node = boot(NC_A100, azure=False, kubernetes=False, baked=True)
    node.start({"timeouts": {"gpuSeconds": 1}})

    node.run("lab gpus 3")
    node.reboot()

    assert "an earlier boot promises 4" in node.becomes("degraded")["error"]["message"]


def test_gpus_that_appear_late_are_waited_for(boot):
    node = boot(T4, gpus=0, kubernetes=False, baked=True)
    node.start(None, "--wait=none")
    node.becomes("waiting: waiting for GPUs")

    node.run("lab gpus 1")

    assert node.run("nodeagent wait --for driver --timeout 60").returncode == 0


def test_nouveau_is_unloaded_and_stays_out_after_a_reboot(boot):
    node = boot(T4, nouveau=True, kubernetes=False)
    node.start()

    node.reboot()

    node.run("nodeagent wait --for driver --timeout 60")
    assert "nouveau owns 0001" not in node.journal("-b -u nodeagent")
    assert len(node.calls("update-initramfs")) == 1


def test_a_busy_nouveau_asks_for_a_reboot_and_the_work_resumes_after_it(boot):
    node = boot(T4, nouveau=True, kubernetes=False)
    node.fault("nouveau-busy")
    assert "nouveau owns 0001:00:00.0" in node.refused(code=17)
    assert node.status()["state"] == "reboot-required"

    node.reboot()

    assert node.run("nodeagent wait --for driver --timeout 60").returncode == 0


def test_a_gpu_bound_to_vfio_is_named_and_left_alone(boot):
    node = boot(NC_A100, baked=True)
    node.run("lab bind 0002:00:00.0 vfio-pci")

    status = node.start()

    assert (status["state"], status["gpus"]["advertised"]) == ("ready", 3)
    assert "0002:00:00.0 is bound to vfio-pci" in status["warnings"][0]
    assert node.out("readlink /sys/bus/pci/devices/0002:00:00.0/driver").endswith("vfio-pci")


def test_b200_gets_fabric_manager_and_its_subnet_manager_with_no_switch_on_pci(boot):
    node = boot("Standard_ND128isr_B200_v6")
    node.delay("fabric", 2)

    assert node.start()["state"] == "ready"

    assert node.version_of("nvlsm")
    assert node.run("ls /sys/module/ib_umad /sys/module/mlx5_ib").returncode == 0
    assert "all 8 GPUs have joined the fabric" in node.journal()


def test_gb200_waits_for_a_fabric_that_it_does_not_manage(boot):
    node = boot("Standard_ND128isr_NDR_GB200_v6")
    node.fault("fabric-stuck")
    assert "4 of 4 GPUs have not joined" in node.refused({"timeouts": {"fabricSeconds": 1}}, code=79)

    node.lift("fabric-stuck")

    assert node.becomes("ready")
    assert node.version_of(FABRIC_MANAGER) == ""
    assert "CoherentGPUMemoryMode=driver" in node.out("modprobe --showconfig")
