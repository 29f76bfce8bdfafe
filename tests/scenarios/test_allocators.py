"""kubelet and the two allocators."""

import json
import re

from tests.scenarios.operator import DRA, DRA_UNIT, PLUGIN_UNIT, T4


def test_the_plugin_follows_a_kubelet_that_starts_long_after_the_agent(boot):
    node = boot(kubelet=False, baked=True)

    assert "the plugin will follow kubelet" in node.run("nodeagent start").stdout
    node.becomes("waiting: waiting for kubelet")
    assert node.run("nodeagent wait --for ready --timeout 12", check=False).returncode == 16
    assert node.calls(PLUGIN_UNIT) == []
    node.run("systemctl start kubelet")

    node.run("nodeagent wait --for ready --timeout 60")
    assert "H100" in node.run_gpu_pod()


def ready_ends_with_kubelet_and_returns_with_it_without_restarting_the_plugin(node):
    plugin = node.pids(PLUGIN_UNIT)

    node.run("systemctl stop kubelet")
    node.until_status(lambda status: (status["state"], status["gpus"]["advertised"]) == ("waiting", 0))
    node.run("systemctl start kubelet")

    assert node.becomes("ready")["gpus"]["advertised"] == 1
    assert node.pids(PLUGIN_UNIT) == plugin


def test_a_kubelet_that_is_active_before_its_socket_exists_does_not_lose_the_plugin(boot):
    node = boot(T4, kubelet=False, baked=True)
    command = node.out("systemctl show --value -p ExecStart kubelet").split("argv[]=")[1].split(" ;")[0]
    script = f"until test -e /run/go; do sleep 0.1; done; exec {command}"
    late = f"[Service]\nExecStart=\nExecStart=sh -c '{script}'\n"
    node.write("/etc/systemd/system/kubelet.service.d/too-late.conf", late)
    node.run("systemctl daemon-reload; systemctl start kubelet")
    node.start(None, "--wait=driver")
    node.becomes("waiting: waiting for kubelet")
    assert node.calls(PLUGIN_UNIT) == []

    node.run("touch /run/go")

    assert node.becomes("ready")
    assert len(node.calls(PLUGIN_UNIT)) == 1

    ready_ends_with_kubelet_and_returns_with_it_without_restarting_the_plugin(node)


def the_resource_slice_is_brought_back_after_a_kubelet_restart(node):
    before = node.pids(DRA_UNIT)

    node.run("systemctl restart kubelet")

    node.until(f"[ $(systemctl show --value -p MainPID {DRA_UNIT}) != {before[DRA_UNIT]} ]")
    node.becomes("ready")
    assert "T4" in node.run_claim_pod()


def an_api_server_that_is_down_restarts_nothing(node):
    plugin = node.pids(DRA_UNIT)
    node.run(
        "systemctl kill -s KILL kube-apiserver; systemctl stop kube-apiserver; systemctl reload nodeagent"
    )

    node.becomes("waiting: waiting for the API server")
    node.run("systemctl start kube-apiserver")

    assert node.becomes("ready")
    assert node.pids(DRA_UNIT) == plugin


def a_slice_whose_plugin_is_dead_is_not_ready(node):
    node.fault("dra")

    node.run(f"systemctl stop {DRA_UNIT}")

    assert node.becomes("failed")["error"]["code"] == 129


def test_the_dra_driver_follows_kubelet_and_the_api_server_and_is_not_ready_when_dead(boot):
    node = boot(T4, control_plane=True, baked=True)
    node.start(DRA)

    the_resource_slice_is_brought_back_after_a_kubelet_restart(node)
    an_api_server_that_is_down_restarts_nothing(node)
    a_slice_whose_plugin_is_dead_is_not_ready(node)


def test_both_allocators_are_refused_before_anything_changes(boot):
    node = boot(T4, kubernetes=False)

    node.refused(DRA | {"devicePlugin": {"enabled": True}}, code=123)

    assert (
        node.out("ls -d /etc/nodeagent/config.json /etc/systemd/system/nodeagent* /var/lib/nodeagent") == ""
    )


def test_a_switch_waits_for_the_pods_and_then_leaves_exactly_one_allocator(boot):
    node = boot(T4, control_plane=True, baked=True)
    node.start()
    node.hold()

    assert "default/long" in node.refused({"devicePlugin": {"enabled": False}}, code=18)
    assert "default/long" in node.refused(DRA, code=18)
    assert [node.show(unit, "ActiveState") for unit in (PLUGIN_UNIT, DRA_UNIT)] == ["active", "inactive"]
    node.release()

    node.has_changed()
    assert [node.show(unit, "ActiveState") for unit in (PLUGIN_UNIT, DRA_UNIT)] == ["inactive", "active"]
    assert node.out(f"systemctl is-enabled {PLUGIN_UNIT} {DRA_UNIT}").split() == ["disabled", "disabled"]
    node.hold("claim")
    assert "default/long" in node.refused({}, code=18)


def test_the_other_allocator_is_stopped_if_it_is_started_on_a_busy_node_and_site_flags_stay(boot):
    node = boot(T4, baked=True)
    site = "[Service]\nExecStart=\nExecStart=/usr/bin/nvidia-device-plugin --mig-strategy single\n"
    node.write(f"/etc/systemd/system/{PLUGIN_UNIT}.service.d/10-site.conf", site)
    node.start()
    node.hold()

    node.run(f"systemd-run -q -u {DRA_UNIT} sleep 600")

    node.until(f"! systemctl is-active {DRA_UNIT}")
    assert node.start()["state"] == "ready"
    assert "--mig-strategy single" in node.calls(PLUGIN_UNIT)[-1]


def the_old_allocator_comes_back_when_the_new_one_cannot_work_and_is_not_disturbed_again(node):
    node.fault("dra")

    assert "the device plugin is back" in node.refused(DRA, code=129)

    plugin = node.pids(PLUGIN_UNIT)
    assert "T4" in node.run_gpu_pod()
    node.run("sleep 6")
    assert (node.status()["state"], node.pids(PLUGIN_UNIT)) == ("ready", plugin)
    assert node.show(DRA_UNIT, "ActiveState") == "inactive"
    node.lift("dra")
    assert node.start()["allocator"] == "dra"
    node.start({})
    assert json.loads(node.out("kubectl get resourceslices -o json"))["items"] == []


def somebody_elses_plugin_is_never_doubled_and_can_be_left_to_serve(node):
    assert node.start({"devicePlugin": {"enabled": False}})
    node.until(f"! systemctl is-active {PLUGIN_UNIT}")
    node.run("systemd-run -q -u daemonset nvidia-device-plugin")
    assert node.becomes("ready")["allocator"] == "none"

    assert "daemonset.service" in node.refused(DRA, code=104)

    assert node.show(DRA_UNIT, "ActiveState") == "inactive"
    assert json.loads(node.out("kubectl get resourceslices -o json"))["items"] == []


def test_the_device_plugin_comes_back_after_a_failed_switch_and_can_be_left_to_somebody_else(boot):
    node = boot(T4, control_plane=True, baked=True)
    node.start()

    the_old_allocator_comes_back_when_the_new_one_cannot_work_and_is_not_disturbed_again(node)
    somebody_elses_plugin_is_never_doubled_and_can_be_left_to_serve(node)


def after_an_undrained_reboot_the_gap_before_the_plugin_is_measured_and_a_drain_advised(node):
    node.hold()
    node.delay("plugin", 2)

    node.cut()

    node.becomes("ready")
    [gap] = re.findall(r"registered ([0-9.]+) s after kubelet.*only a drain", node.journal())
    assert float(gap) >= 2


def the_agents_plugin_makes_way_for_a_stranger_of_the_other_kind_that_comes_later(node):
    node.start(DRA)

    node.run("systemd-run -q -u daemonset nvidia-device-plugin")

    assert node.becomes("failed")["error"]["code"] == 104
    assert node.show(DRA_UNIT, "ActiveState") == "inactive"
    node.run("systemctl stop daemonset")
    assert node.becomes("ready")


def test_an_undrained_reboot_is_reported_and_a_later_stranger_is_given_way_to(boot):
    node = boot(T4, control_plane=True, baked=True)
    node.start()

    after_an_undrained_reboot_the_gap_before_the_plugin_is_measured_and_a_drain_advised(node)
    node.release()
    the_agents_plugin_makes_way_for_a_stranger_of_the_other_kind_that_comes_later(node)
