"""MIG and time-slicing."""

import json

from tests.scenarios.operator import DRA, NC_H100, PLUGIN_UNIT, STATIC_POD, T4

NC_A100 = "Standard_NC24ads_A100_v4"
SINGLE = {"mig": {"profile": "MIG3g"}}
MIXED = {"mig": {"gpus": [{"indices": [0], "layout": ["1g.12gb", "2g.24gb", "3g.47gb"]}]}}


def slices_are_served_left_alone_when_right_and_restored_after_a_reboot(node):
    assert node.start(SINGLE)["gpus"]["advertised"] == 2
    node.has_allocatable(4)
    assert node.run_gpu_pod().count("MIG 3g.47gb") == 1
    assert node.has_label("nvidia.com/gpu.count", 4)["nvidia.com/gpu.product"].endswith("-MIG-3g.47gb")
    changes, plugin = node.calls("mig "), node.pids(PLUGIN_UNIT)
    node.run("systemctl restart nodeagent")
    node.start()
    assert (node.calls("mig "), node.pids(PLUGIN_UNIT)) == (changes, plugin)

    node.reboot()

    node.becomes("ready")
    assert node.read("/var/run/cdi/nvidia.yaml").count("name: MIG-") == 4
    assert "MIG 3g.47gb" in node.run_gpu_pod()


def a_layout_changes_only_on_idle_gpus_and_an_impossible_one_destroys_nothing(node):
    node.hold()

    assert "pod default/long" in node.refused({"mig": {"profile": "MIG1g"}}, code=18)
    assert "do not fit" in node.refused({"mig": {"layout": ["1g.12gb+me"] * 2}}, code=109)
    node.release()
    node.fault("gpu-process")
    assert "pid 1 " in node.refused(MIXED, code=18)
    assert (node.calls("mig destroy"), node.status()["state"]) == ([], "ready")
    assert "MIG 3g.47gb" in node.run_gpu_pod()
    node.lift("gpu-process")

    node.start()
    node.has_allocatable(1, "mig-2g.24gb")
    assert "MIG 2g.24gb" in node.pod("nvidia.com/mig-2g.24gb")
    assert "MIG 1g" not in (whole := node.run_gpu_pod())
    assert "H100" in whole
    node.has_label("nvidia.com/mig-1g.12gb.count", 1)

    node.start({})
    node.has_allocatable(2)
    assert "MIG" not in node.out("nvidia-smi -L") + node.read("/var/run/cdi/nvidia.yaml")
    node.until("! kubectl get nodes --show-labels | grep mig-1g")


def test_slices_are_served_and_their_layout_changes_only_when_that_is_safe(boot):
    node = boot(NC_H100, control_plane=True, baked=True)

    slices_are_served_left_alone_when_right_and_restored_after_a_reboot(node)
    a_layout_changes_only_on_idle_gpus_and_an_impossible_one_destroys_nothing(node)


def test_a_layout_does_not_change_on_a_gpu_with_a_fault(boot):
    node = boot(NC_H100, baked=True)
    node.start(SINGLE)
    node.run("lab xid 119")
    node.becomes("degraded")

    node.refused({"mig": {"profile": "MIG1g"}}, code=93)

    status = node.until_status(lambda now: now["pendingChange"])
    assert ("layout stays" in status["pendingChange"]["message"], node.calls("mig destroy")) == (True, [])
    node.run("nodeagent resume --clear-faults")
    assert "14 MIG slices" in node.start()["conditions"][0]["message"]
    assert "nodes and links are missing" not in node.out("journalctl -u nodeagent | grep repairing")


def test_a_pending_mode_asks_for_a_reboot_and_the_work_resumes_after_it(boot):
    node = boot(NC_A100, control_plane=True, baked=True)

    assert "pending" in node.refused({"mig": {"profile": "1g.10gb"}}, code=17)
    assert (node.status()["state"], node.calls(PLUGIN_UNIT)) == ("reboot-required", [])
    assert node.has_condition("RebootRequired")["message"].startswith("E17")
    assert node.show("nodeagent-reboot", "ActiveState") == "inactive"

    for _ in ("the mode changes", "the mode stays, and the instances are lost"):
        node.reboot()
        node.becomes("ready")
        assert node.out("nvidia-smi -L").count("MIG 1g.10gb") == 7
    assert "MIG 1g.10gb" in node.run_gpu_pod()


def test_a_node_whose_other_gpus_are_at_work_keeps_its_plugin_and_is_not_rebooted(boot):
    node = boot("Standard_NC48ads_A100_v4", baked=True)
    node.start()
    node.hold()
    idle = 1 - int(node.out("ls /proc/$(pgrep -xf 'sleep 600')/root/dev/nvidia[01]")[-1])
    settings = {"mig": {"gpus": [{"indices": [idle], "profile": "MIG1g"}]}, "reboot": {"automatic": True}}

    assert "no automatic reboot" in node.refused(settings, code=17)

    assert [node.show(unit, "ActiveState") for unit in (PLUGIN_UNIT, "nodeagent-reboot")] == [
        "active",
        "inactive",
    ]


def test_automatic_reboots_end_at_their_limit(boot):
    node = boot(NC_A100, kubernetes=False, baked=True)
    node.fault("mig-stuck")
    first = node.guest.init()

    node.refused(SINGLE | {"reboot": {"automatic": True, "delaySeconds": 8, "limit": 1}}, code=17)

    node.guest.await_boot(after=first)
    assert "also after 1 reboots" in node.becomes("failed")["error"]["message"]
    assert node.show("nodeagent-reboot", "ActiveState") == "inactive"


def test_a_failure_to_create_is_not_hidden_and_a_claim_gets_a_slice(boot):
    node = boot(NC_H100, control_plane=True, baked=True)
    node.fault("mig-create")

    assert "creating an instance on 0001:00:00.0" in node.refused(MIXED | DRA, code=110)
    node.lift("mig-create")

    assert node.start()["gpus"]["advertised"] == 2
    node.run("nodeagent manifests | kubectl apply -f -")
    assert "  MIG " in node.pod("mig-claim")

    node.hold("mig-claim")
    node.fault("dra")
    node.run("systemctl stop dra-driver-nvidia-gpu")
    destroyed = node.calls("mig destroy")
    node.run(f"echo '{json.dumps(SINGLE | DRA)}' > /root/c; nodeagent start --config /root/c", check=False)
    assert (node.step("mig")["error"]["code"], node.calls("mig destroy")) == (18, destroyed)


def test_slices_that_are_gone_do_not_count(boot):
    node = boot(NC_H100, baked=True)
    node.start(SINGLE)
    foreign = {"devicePlugin": {"enabled": False}}
    node.start(SINGLE | foreign)
    node.run("systemd-run -q -u daemonset nvidia-device-plugin --mig-strategy single")
    node.becomes("ready")

    node.start({"mig": {"profile": "MIG7g"}} | foreign)

    assert "devices that are gone" in node.becomes("failed")["error"]["message"]


def test_a_gpu_that_an_init_container_has_is_in_use(boot):
    node = boot(T4, baked=True)
    node.start()
    main = "  containers: [{name: main, image: localhost/busybox:lab}]"
    edits = 's/@NAME@/long/; s/command: .*/command: [sleep, "600"]/'
    edits += f"; s|^  containers:|{main}\\n  initContainers:|"
    node.run(f"sed '{edits}' /usr/share/lab/gpu.yaml | {STATIC_POD} long Pending")
    node.until("pgrep -fx 'sleep 600'")

    assert "default/long" in node.refused({"devicePlugin": {"timeSlicing": {"replicas": 4}}}, code=18)

    node.release()
    assert node.has_changed()


def test_time_slices_are_served_and_never_change_under_a_pod(boot):
    node = boot(T4, control_plane=True, baked=True)
    node.start()
    node.hold()
    slicing = {"devicePlugin": {"timeSlicing": {"replicas": 4}}}

    assert "keeps sharing" in node.refused(slicing, code=18)
    plugin = node.pids(PLUGIN_UNIT)
    node.run(f"systemctl stop {PLUGIN_UNIT}")
    node.until("nodeagent status | grep 'E18.*keeps sharing' && systemctl is-active nvidia-device-plugin")
    assert node.pids(PLUGIN_UNIT) != plugin
    assert node.has_label("nvidia.com/gpu.replicas", 1)
    node.has_allocatable(1)
    node.release()

    assert node.has_changed()["gpus"]["advertised"] == 1
    node.has_allocatable(4)
    node.hold()
    assert "T4" in node.run_gpu_pod()
    assert node.has_label("nvidia.com/gpu.replicas", 4)["nvidia.com/gpu.product"] == "Tesla-T4-SHARED"


def test_under_the_cse_the_reboot_waits_for_the_end_of_provisioning(boot):
    node = boot(NC_A100, kubernetes=False, baked=True)
    node.write("/etc/nodeagent/config.d/99-soon.json", json.dumps({"reboot": {"delaySeconds": 1}}))

    result = node.run("GPU_NODE=true GPU_INSTANCE_PROFILE=MIG1g nodeagent start --from-cse-env", check=False)

    assert (result.returncode, "provision.complete" in result.stderr) == (17, True)
    node.run("sleep 4")
    assert node.show("nodeagent-reboot", "ActiveState") == "activating"
    first = node.guest.init()
    node.write("/opt/azure/containers/provision.complete", "")

    node.guest.await_boot(after=first)
    node.run("nodeagent wait --for driver --timeout 60")
    assert node.out("nvidia-smi -L").count("MIG 1g.10gb") == 7


def test_what_agentbaker_set_up_for_mig_gives_way_to_the_settings(boot):
    node = boot(NC_H100, baked=True)
    partitioner = "[Service]\nType=oneshot\nExecStart=true\n[Install]\nWantedBy=multi-user.target\n"
    node.write("/etc/systemd/system/mig-partition.service", partitioner)
    node.run("systemctl enable mig-partition")
    drop_in = f"/etc/systemd/system/{PLUGIN_UNIT}.service.d/10-device-plugin-config.conf"
    command = "ExecStart=/usr/bin/nvidia-device-plugin --mig-strategy single --pass-device-specs"
    node.write(drop_in, f"[Service]\nExecStart=\n{command}\n")

    node.start(MIXED)

    assert "MIG 2g.24gb" in node.pod("nvidia.com/mig-2g.24gb")
    assert node.out("systemctl is-enabled mig-partition") == "disabled"
    assert "\nExecStart=/usr/bin/nvidia-device-plugin --pass-device-specs\n" in node.read(drop_in)

    plugin = node.pids(PLUGIN_UNIT)
    node.write(drop_in, f"[Service]\nExecStart=\n{command}\n")
    node.start()
    assert (command in node.read(drop_in), node.pids(PLUGIN_UNIT)) == (False, plugin)
