"""The agent goes on watching whatever its configuration says, and its verdict does not outlive it."""

import json

import pytest

from tests.scenarios.operator import DRA, H100, PLUGIN_UNIT, T4

DROP_IN = "/etc/nodeagent/config.d/50-site.json"
METRICS = "/run/nodeagent/nodeagent.prom"
KURED = "/var/run/reboot-required"
TYPO = '{"mig": {"profle": "1g.10gb"}}'


def has_event(node, reason):
    path = f"events?fieldSelector=source=nodeagent,reason={reason}"
    node.until_object(path, lambda events: events["items"])


def is_cordoned(node):
    return bool(node.object()["spec"].get("unschedulable"))


def a_refused_reload_ends_no_repair(node):
    node.write(DROP_IN, json.dumps({"driver": {"flavor": "proprietary"}, "gds": {"enabled": True}}))
    node.run("systemctl reload nodeagent")

    node.until("nodeagent status | grep 'warning: E19 .* last good configuration'")
    node.run("systemctl stop nvidia-persistenced", check=False)
    node.until("systemctl is-active nvidia-persistenced && nodeagent wait --for ready")
    node.refused(code=19)
    has_event(node, "ImpossibleDriver")


def a_typo_is_reported_and_the_next_boot_has_the_last_good_configuration(node):
    node.write(DROP_IN, TYPO)
    node.run("systemctl reload nodeagent")
    has_event(node, "InvalidConfiguration")
    node.until(
        f"""grep 'warning{{code="78",name="invalid-configuration",step="configuration"}} 1' {METRICS}"""
    )

    node.cut()

    assert node.becomes("ready")["pendingChange"]["error"]["code"] == 78
    node.await_cluster(registered=True)
    node.has_allocatable(2)  # Time-slicing is a part of the last good configuration.
    node.run(f"rm {DROP_IN}")
    node.until_status(lambda status: status["pendingChange"] is None)
    node.until_node(lambda now: "GPUWarning" not in json.dumps(now))


def a_warning_reaches_the_node_and_the_metrics(node):
    node.fault("ecc", 500)

    node.until(f"""grep 'nodeagent_warning{{code="253"' {METRICS}""")
    node.until_node(lambda now: "500 uncorrectable" in json.dumps(now))
    node.until_status(lambda status: "500 uncorrectable" in str(status["warnings"]))
    assert node.has_condition("GpusAdvertised")["status"] == "True"
    node.lift("ecc")


def time_slices_are_shared_and_never_change_under_a_pod(node):
    node.hold()
    assert "T4" in node.run_gpu_pod()

    assert "keeps sharing" in node.refused({"devicePlugin": {"timeSlicing": {"replicas": 4}}}, code=18)
    assert node.status()["state"] == "ready"
    plugin = node.pids(PLUGIN_UNIT)

    node.run(f"systemctl stop {PLUGIN_UNIT}")

    node.until(f"systemctl is-active {PLUGIN_UNIT} && nodeagent status | grep 'E18.*keeps sharing'")
    assert node.pids(PLUGIN_UNIT) != plugin
    assert node.has_label("nvidia.com/gpu.replicas", 2)
    node.has_allocatable(2)


def a_change_that_waits_is_no_outage_and_no_repair(node):
    node.has_label("nodeagent/maintenance", "pending")
    assert node.has_condition("GpusAdvertised")["status"] == "True"
    repairs = node.journal().count("repairing: ")

    node.release()

    assert node.has_changed()["gpus"]["advertised"] == 1
    node.has_allocatable(4)
    assert node.has_label("nvidia.com/gpu.replicas", 4)["nvidia.com/gpu.product"] == "Tesla-T4-SHARED"
    node.until_node(lambda now: "nodeagent/maintenance" not in now["metadata"]["labels"])
    assert node.journal().count("repairing: ") == repairs


def a_switch_that_cannot_be_made_leaves_the_old_allocator_serving_and_repaired(node):
    node.fault("download")

    assert "the device plugin stays" in node.refused(DRA, code=83)

    node.run(f"systemctl stop {PLUGIN_UNIT}")
    node.until(f"systemctl is-active {PLUGIN_UNIT} && nodeagent wait --for ready")
    assert "T4" in node.run_gpu_pod()
    node.lift("download")
    assert node.start()["allocator"] == "dra"
    node.start({})


def a_status_that_cannot_be_written_is_not_ready(node):
    node.run("mount --bind /run/nodeagent /run/nodeagent && mount -o remount,bind,ro /run/nodeagent")

    assert node.has_condition("FileAccessFailed")["status"] == "False"
    assert node.becomes("degraded")["error"]["name"] == "status-expired"
    assert node.run("nodeagent wait --for ready", check=False).returncode == 105
    node.run("umount /run/nodeagent")
    node.becomes("ready")


def a_killed_daemon_takes_its_verdict_with_it(node):
    node.has_condition("GpusAdvertised")
    node.write("/run/systemd/system/nodeagent.service.d/x.conf", "[Service]\nRestart=no\n")

    node.run("systemctl daemon-reload; systemctl kill -s KILL --kill-whom=main nodeagent")

    assert node.has_condition("AgentStopped")["status"] == "Unknown"
    assert 'nodeagent_state{state="stopped"} 1' in node.read(METRICS)


def with_no_good_configuration_the_node_is_told_and_faults_are_still_handled(node):
    node.write(DROP_IN, TYPO)
    node.run("rm -f /var/lib/nodeagent/last-good-config.json; systemctl restart nodeagent", check=False)

    assert node.has_condition("InvalidConfiguration")["status"] == "False"
    assert node.run("nodeagent wait --for driver", check=False).returncode == 78
    node.run("lab xid 79")
    node.until(f"test -e {KURED} && ! systemctl is-active {PLUGIN_UNIT}")


@pytest.mark.long
def test_watching_never_stops_and_a_verdict_expires(boot):
    node = boot(T4, control_plane=True, baked=True)
    node.start({"devicePlugin": {"timeSlicing": {"replicas": 2}}})

    a_refused_reload_ends_no_repair(node)
    a_typo_is_reported_and_the_next_boot_has_the_last_good_configuration(node)
    a_warning_reaches_the_node_and_the_metrics(node)
    time_slices_are_shared_and_never_change_under_a_pod(node)
    a_change_that_waits_is_no_outage_and_no_repair(node)
    a_switch_that_cannot_be_made_leaves_the_old_allocator_serving_and_repaired(node)
    a_status_that_cannot_be_written_is_not_ready(node)
    a_killed_daemon_takes_its_verdict_with_it(node)
    with_no_good_configuration_the_node_is_told_and_faults_are_still_handled(node)


def is_barred(node, error, reboot=True, gpus_left=0):
    if gpus_left:
        node.until_status(lambda status: "withheld: " in str(status["error"]))
        node.has_allocatable(gpus_left)
    else:
        node.until(f"! systemctl is-active {PLUGIN_UNIT}")
    node.until_node(lambda now: now["spec"].get("unschedulable"))
    assert (node.status()["error"]["name"], node.out(f"ls {KURED}") == KURED) == (error, reboot)


def serves_again(node):
    assert node.becomes("ready")["gpus"]["advertised"] == 8
    # A new daemon does not wait out the limit on the updates of a Node that flaps.
    node.run("systemctl restart nodeagent && nodeagent wait --for ready")
    node.until(f"! test -e {KURED}")
    node.until_node(lambda now: not now["spec"].get("unschedulable"))


def the_agents_own_trouble_takes_no_gpu_away(node):
    plugin = node.pids(PLUGIN_UNIT)
    node.run("systemctl stop dbus.socket dbus.service; lab xid 13")

    node.has_condition("SystemdUnreachable")
    node.run("sleep 5")
    assert (is_cordoned(node), node.out(f"ls {KURED}")) == (False, "")
    node.run("systemctl start dbus.socket dbus.service")
    assert (node.becomes("ready")["error"], node.pids(PLUGIN_UNIT)) == (None, plugin)


def a_gpu_that_has_left_the_bus_is_not_offered(node):
    node.run("lab gpus 7")
    is_barred(node, "gpus-missing", gpus_left=7)
    assert node.has_condition("GpusMissing")["status"] == "False"
    assert node.journal("NODEAGENT_CODE=40 -o cat")
    assert node.run("nodeagent doctor --timeout 20", check=False).returncode == 40
    node.run("lab gpus 8")
    serves_again(node)


def a_hung_nvml_bars_pods_until_it_answers(node):
    node.fault("nvml-hang")
    is_barred(node, "nvml-hung")
    node.lift("nvml-hang")
    serves_again(node)


def a_fault_that_the_driver_clears_ends_by_itself(node):
    node.fault("remap-pending")
    node.run("lab xid 63")
    is_barred(node, "gpu-needs-reset", gpus_left=7)
    node.lift("remap-pending")
    serves_again(node)


def a_dead_fabric_takes_no_pods_and_nor_does_a_restarted_one(node):
    node.fault("fabricmanager")
    node.run("systemctl kill -s KILL nvidia-fabricmanager")
    is_barred(node, "fabric-manager-failed", reboot=False)
    node.lift("fabricmanager")
    node.run("systemctl reset-failed nvidia-fabricmanager; systemctl start nvidia-fabricmanager")
    node.until(f"nodeagent status | grep 'E93 .*restarted with no GPU reset' && test -e {KURED}")
    assert (node.show(PLUGIN_UNIT, "ActiveState"), is_cordoned(node)) == ("inactive", True)


def a_restarted_fabric_manager_and_a_fatal_sxid_ask_for_a_reset(node):
    def has_error(name):
        return node.until_status(lambda status: (status["error"] or {}).get("name") == name)["error"]

    node.run("nodeagent resume --clear-faults")
    node.becomes("ready")
    starts = len(node.calls("nv-fabricmanager -c"))

    node.run("systemctl restart nvidia-fabricmanager")

    assert has_error("fabric-restarted")["code"] == 93
    node.until(f"! systemctl is-active {PLUGIN_UNIT}")
    assert len(node.calls("nv-fabricmanager -c")) <= starts + 1
    node.run("lab kmsg 'nvidia-nvswitch0: SXid (PCI:0061:00:00.0): 20034, Fatal, Link 30 LTSSM Fault Up'")
    assert "SXid 20034" in has_error("gpu-needs-reset")["message"]
    node.until(f"! systemctl is-active {PLUGIN_UNIT}")


@pytest.mark.long
def test_withholding_the_cordon_and_the_reboot_signal_follow_one_rule(boot):
    node = boot(H100, control_plane=True, baked=True)
    node.start({"health": {"cordon": True}, "timeouts": {"nvmlSeconds": 8}})

    the_agents_own_trouble_takes_no_gpu_away(node)
    a_gpu_that_has_left_the_bus_is_not_offered(node)
    a_hung_nvml_bars_pods_until_it_answers(node)
    a_fault_that_the_driver_clears_ends_by_itself(node)
    a_dead_fabric_takes_no_pods_and_nor_does_a_restarted_one(node)
    a_restarted_fabric_manager_and_a_fatal_sxid_ask_for_a_reset(node)
