"""kubelet and the two allocators."""

import json
import re

import pytest

from tests.scenarios.operator import DRA, DRA_UNIT, PLUGIN_UNIT, T4
from tests.scenarios.test_plugin_upkeep import is_woken

SLICED = {"devicePlugin": {"timeSlicing": {"replicas": 2}}}
PLUGIN_SPEC = "/var/run/cdi/k8s.device-plugin.nvidia.com-gpu.json"
SITE_FLAGS = "[Service]\nExecStart=\nExecStart=/usr/bin/nvidia-device-plugin --mig-strategy single\n"


def the_plugin_waits_for_a_kubelet_that_starts_long_after_the_agent(node):
    assert "the plugin will follow kubelet" in node.run("nodeagent start").stdout

    node.becomes("waiting: waiting for kubelet")
    assert node.run("nodeagent wait --for ready --timeout 12", check=False).returncode == 16
    assert node.calls(PLUGIN_UNIT) == []


def a_kubelet_that_is_active_before_its_socket_exists_does_not_lose_the_plugin(node):
    command = node.out("systemctl show --value -p ExecStart kubelet").split("argv[]=")[1].split(" ;")[0]
    script = f"until test -e /root/go; do sleep 0.1; done; exec {command}"
    late = f"[Service]\nExecStart=\nExecStart=sh -c '{script}'\n"
    node.write("/etc/systemd/system/kubelet.service.d/too-late.conf", late)
    node.run("systemctl daemon-reload; systemctl enable --now kubelet")
    node.start(None, "--wait=driver")
    node.becomes("waiting: waiting for kubelet")
    assert node.calls(PLUGIN_UNIT) == []

    node.run("touch /root/go")

    node.run("nodeagent wait --for ready --timeout 60")
    assert len(node.calls(PLUGIN_UNIT)) == 1


def ready_ends_with_kubelet_and_returns_with_it_without_restarting_the_plugin(node):
    plugin = node.pids(PLUGIN_UNIT)

    node.run("systemctl stop kubelet")
    node.until_status(lambda status: (status["state"], status["gpus"]["advertised"]) == ("waiting", 0))
    node.run("systemctl start kubelet")

    assert node.becomes("ready")["gpus"]["advertised"] == 1
    assert node.pids(PLUGIN_UNIT) == plugin


def the_other_allocator_is_stopped_if_it_is_started_on_a_busy_node(node):
    node.run(f"systemd-run -q -u {DRA_UNIT} sleep 600")

    node.until(f"! systemctl is-active {DRA_UNIT}")
    assert node.start()["state"] == "ready"


def after_an_undrained_reboot_the_gap_before_the_plugin_is_measured_and_a_drain_advised(node):
    node.delay("plugin", 2)

    node.cut()

    node.becomes("ready")
    [gap] = re.findall(r"registered ([0-9.]+) s after kubelet.*only a drain", node.journal())
    assert float(gap) >= 2


@pytest.mark.long
def test_the_device_plugin_follows_kubelet_and_keeps_the_sites_flags(boot):
    node = boot(T4, kubelet=False, baked=True)
    node.write(f"/etc/systemd/system/{PLUGIN_UNIT}.service.d/10-site.conf", SITE_FLAGS)

    the_plugin_waits_for_a_kubelet_that_starts_long_after_the_agent(node)
    a_kubelet_that_is_active_before_its_socket_exists_does_not_lose_the_plugin(node)
    ready_ends_with_kubelet_and_returns_with_it_without_restarting_the_plugin(node)
    assert "T4" in node.run_gpu_pod()
    node.hold()
    the_other_allocator_is_stopped_if_it_is_started_on_a_busy_node(node)
    assert "--mig-strategy single" in node.calls(PLUGIN_UNIT)[-1]
    after_an_undrained_reboot_the_gap_before_the_plugin_is_measured_and_a_drain_advised(node)


def test_both_allocators_are_refused_before_anything_changes(boot):
    node = boot(T4, kubernetes=False)

    node.refused(DRA | {"devicePlugin": {"enabled": True}}, code=123)

    assert (
        node.out("ls -d /etc/nodeagent/config.json /etc/systemd/system/nodeagent* /var/lib/nodeagent") == ""
    )


def states(node):
    return [node.show(unit, "ActiveState") for unit in (PLUGIN_UNIT, DRA_UNIT)]


def slices(node):
    return json.loads(node.out("kubectl get resourceslices -o json"))["items"]


def is_served(status):
    return status["state"] == "ready" and status["gpus"]["advertised"] == 1 and status["pendingChange"]


def serves_meanwhile(node, unit, other):
    """The allocator that a pending change has left in place is counted, and comes back when it is stopped."""
    node.until_status(is_served, 30)
    start = {PLUGIN_UNIT: "plugin", DRA_UNIT: "dra"}[unit]
    node.delay(start, 3)  # So that the gap shows, and the `ready` after it is a new one.

    node.run(f"systemctl stop {unit}")

    node.until_status(lambda status: status["state"] != "ready", 30)
    node.until_status(is_served, 30)
    assert (node.show(unit, "ActiveState"), node.show(other, "ActiveState")) == ("active", "inactive")
    node.delay(start, 0)


def the_device_plugin_is_kept_up_while_changes_wait_for_a_pod(node):
    node.hold()
    assert "default/long" in node.refused({"devicePlugin": {"enabled": False}}, code=18)
    node.refused(SLICED, code=18)
    serves_meanwhile(node, PLUGIN_UNIT, DRA_UNIT)
    assert "default/long" in node.refused(DRA, code=18)
    assert states(node) == ["active", "inactive"]
    serves_meanwhile(node, PLUGIN_UNIT, DRA_UNIT)
    node.run(f"rm {PLUGIN_SPEC}")
    node.until(f"test -s {PLUGIN_SPEC}", 30)
    node.becomes("ready")

    node.fault("plugin")
    node.run(f"systemctl stop {PLUGIN_UNIT}")
    assert node.becomes("failed")["error"]["code"] == 86
    node.lift("plugin")
    node.becomes("ready")


def the_old_allocator_comes_back_when_the_new_one_cannot_work_and_is_not_disturbed_again(node):
    node.fault("dra")
    node.release()
    node.until_status(lambda status: "the device plugin is back" in str(status["pendingChange"]))
    assert "the device plugin is back" in node.refused(DRA, code=129)

    plugin, tries = node.pids(PLUGIN_UNIT), node.calls("gpu-kubelet-plugin")
    assert "T4" in node.run_gpu_pod()
    node.run("sleep 6")
    assert (node.status()["state"], node.pids(PLUGIN_UNIT)) == ("ready", plugin)
    serves_meanwhile(node, PLUGIN_UNIT, DRA_UNIT)
    assert node.calls("gpu-kubelet-plugin") == tries
    node.lift("dra")


def a_switch_leaves_exactly_one_allocator(node):
    assert node.start()["allocator"] == "dra"

    assert states(node) == ["inactive", "active"]
    assert node.out(f"systemctl is-enabled {PLUGIN_UNIT} {DRA_UNIT}").split() == ["disabled", "disabled"]


def the_dra_driver_is_kept_up_while_a_switch_waits_for_a_pod(node):
    node.hold("claim")
    assert "default/long" in node.refused({}, code=18)
    serves_meanwhile(node, DRA_UNIT, PLUGIN_UNIT)
    is_woken(node, DRA_UNIT)
    status = node.until_status(is_served)
    assert status["warnings"] == [f"E18 {status['pendingChange']['message']}"]

    node.release()

    node.has_changed()
    assert (states(node), slices(node)) == (["active", "inactive"], [])


def somebody_elses_plugin_is_never_doubled_and_can_be_left_to_serve(node):
    assert node.start({"devicePlugin": {"enabled": False}})
    node.until(f"! systemctl is-active {PLUGIN_UNIT}")
    node.run("systemd-run -q -u daemonset nvidia-device-plugin")
    assert node.becomes("ready")["allocator"] == "none"

    assert "daemonset.service" in node.refused(DRA, code=104)

    assert node.show(DRA_UNIT, "ActiveState") == "inactive"
    assert slices(node) == []


@pytest.mark.long
def test_a_switch_waits_for_pods_and_whichever_allocator_serves_is_watched_and_repaired(boot):
    node = boot(T4, control_plane=True, baked=True)
    node.start()

    the_device_plugin_is_kept_up_while_changes_wait_for_a_pod(node)
    the_old_allocator_comes_back_when_the_new_one_cannot_work_and_is_not_disturbed_again(node)
    a_switch_leaves_exactly_one_allocator(node)
    the_dra_driver_is_kept_up_while_a_switch_waits_for_a_pod(node)
    somebody_elses_plugin_is_never_doubled_and_can_be_left_to_serve(node)
