"""Plugins that are frozen or short of a GPU, kubelet's restarts, and changes that wait."""

import pytest

from tests.scenarios.operator import CDI, DRA, DRA_UNIT, ENVVAR, NC_H100, PLUGIN_UNIT, T4

SECOND = "0002:00:00.0"
KUBELET_SOCKET = "/var/lib/kubelet/device-plugins/kubelet.sock"
SLICED = {"devicePlugin": {"timeSlicing": {"replicas": 2}}}
PLUGIN_SPEC = "/var/run/cdi/k8s.device-plugin.nvidia.com-gpu.json"


def until_error(node, words, timeout=45):
    return node.until_status(lambda now: words in (now["error"] or {}).get("message", ""), timeout)["error"]


def cgroup(unit):
    return f"/sys/fs/cgroup$(systemctl show --value -p ControlGroup {unit})"


def is_woken(node, unit):
    """SIGSTOP is mended without a restart."""
    pid = node.pids(unit)[unit]
    node.run(f"kill -STOP {pid}")
    node.until(f"grep 'State:.[SR]' /proc/{pid}/status", 30)


def kubelets_restarts_are_no_repairs(node, unit):
    before, pids = node.journal().count("repairing:"), node.pids("nodeagent", unit)
    # An agent that is too slow to see kubelet down, and a plugin that is slow to register again.
    node.run(f"kill -STOP {' '.join(pids.values())}; rm {KUBELET_SOCKET}; systemctl restart kubelet")
    node.until(f"test -S {KUBELET_SOCKET}")
    node.run(f"kill -CONT {pids['nodeagent']}; sleep 2; kill -CONT {pids[unit]} || true")
    for _ in range(3):
        node.run("sleep 2; systemctl restart kubelet")
    node.becomes("ready", 45)
    assert node.journal().count("repairing:") == before


def a_plugin_that_no_signal_wakes_is_restarted(node):
    before = node.pids(PLUGIN_UNIT)
    node.run(f"echo 1 > {cgroup(PLUGIN_UNIT)}/cgroup.freeze")
    node.until_status(lambda now: now["state"] != "ready", 30)
    node.becomes("ready")
    assert node.pids(PLUGIN_UNIT) != before


def an_unlisted_xid_is_named_and_never_forgotten(node):
    plugin = node.pids(PLUGIN_UNIT)
    node.run("lab xid 190 1")
    error = until_error(node, "1 of 2")
    assert (error["name"], SECOND in error["message"], "Xid 190" in error["message"]) == (
        "gpu-suspect",
        True,
        True,
    )

    node.run(f"echo 1 > {cgroup(PLUGIN_UNIT)}/cgroup.freeze")
    assert SECOND in until_error(node, "not restarted", 60)["message"]
    node.run(f"echo 0 > {cgroup(PLUGIN_UNIT)}/cgroup.freeze")
    until_error(node, "1 of 2")
    assert node.pids(PLUGIN_UNIT) == plugin


def a_strangers_frozen_plugin_is_reported_and_left_alone(node):
    node.start({"devicePlugin": {"enabled": False}})
    node.run("systemd-run -q -u daemonset nvidia-device-plugin")
    node.becomes("ready")
    pid = node.pids("daemonset")["daemonset"]
    node.run(f"kill -STOP {pid}")
    assert until_error(node, "daemonset.service", 30)["code"] == 86
    node.run(f"grep 'State:.T' /proc/{pid}/status && kill -CONT {pid}")
    node.becomes("ready")


@pytest.mark.long
def test_a_device_plugin_is_judged_by_its_answers(boot):
    node = boot(NC_H100, baked=True)
    node.start()

    kubelets_restarts_are_no_repairs(node, PLUGIN_UNIT)
    a_plugin_that_no_signal_wakes_is_restarted(node)
    an_unlisted_xid_is_named_and_never_forgotten(node)
    a_strangers_frozen_plugin_is_reported_and_left_alone(node)


@pytest.mark.long
def test_a_plugin_frozen_with_no_socket_is_killed_long_before_systemd_would(boot):
    node = boot(T4, baked=True)
    node.start()
    socket = "/var/lib/kubelet/device-plugins/nvidia-gpu.sock"

    node.run(f"echo 1 > {cgroup(PLUGIN_UNIT)}/cgroup.freeze && rm {socket}")

    node.until(f"test -S {socket}", 70)  # systemd gives a unit 90 s to stop.
    node.becomes("ready")


def serves_meanwhile(node, unit, other):
    """The allocator that a pending change has left in place is counted, and comes back when it is stopped."""

    def is_served(status):
        return (status["state"], status["gpus"]["advertised"], bool(status["pendingChange"])) == (
            "ready",
            1,
            True,
        )

    node.until_status(is_served, 30)
    node.run(f"systemctl stop {unit}")
    node.until(f"systemctl is-active {unit}", 30)
    node.until_status(is_served, 30)
    assert node.show(other, "ActiveState") == "inactive"


def the_device_plugin_is_kept_up_while_changes_wait(node):
    node.hold()
    node.refused(SLICED, code=18)
    serves_meanwhile(node, PLUGIN_UNIT, DRA_UNIT)
    node.refused(DRA, code=18)
    serves_meanwhile(node, PLUGIN_UNIT, DRA_UNIT)
    node.run(f"rm {PLUGIN_SPEC}")
    node.until(f"test -s {PLUGIN_SPEC}", 30)
    node.becomes("ready")

    node.fault("plugin")
    node.run(f"systemctl stop {PLUGIN_UNIT}")
    assert node.becomes("failed")["error"]["code"] == 86
    node.lift("plugin")
    node.becomes("ready")


def the_device_plugin_is_kept_up_after_dra_was_given_up(node):
    node.fault("dra")
    node.release()
    node.until("nodeagent status | grep 'the device plugin is back'")
    tries = node.calls("gpu-kubelet-plugin")
    serves_meanwhile(node, PLUGIN_UNIT, DRA_UNIT)
    assert node.calls("gpu-kubelet-plugin") == tries
    node.lift("dra")


def the_dra_driver_is_kept_up_while_a_switch_waits(node):
    node.hold("claim")
    node.refused({}, code=18)
    serves_meanwhile(node, DRA_UNIT, PLUGIN_UNIT)
    is_woken(node, DRA_UNIT)
    assert node.becomes("ready")["warnings"] == [f"E18 {node.status()['pendingChange']['message']}"]


@pytest.mark.long
def test_whichever_allocator_serves_is_watched_and_repaired(boot):
    node = boot(T4, control_plane=True, baked=True)
    node.start()

    the_device_plugin_is_kept_up_while_changes_wait(node)
    the_device_plugin_is_kept_up_after_dra_was_given_up(node)
    node.start(DRA)
    is_woken(node, DRA_UNIT)
    node.becomes("ready")
    kubelets_restarts_are_no_repairs(node, DRA_UNIT)
    the_dra_driver_is_kept_up_while_a_switch_waits(node)


def an_owed_restart_of_containerd_is_no_outage(node):
    node.write("/etc/systemd/system/kubelet.service.d/x.conf", "[Unit]\nRequires=containerd.service\n")
    node.run("systemctl daemon-reload")
    pids = node.pids("containerd", PLUGIN_UNIT)

    node.refused(ENVVAR, code=92)

    status = node.becomes("ready", 20)
    assert (status["pendingChange"]["step"], node.pids(*pids)) == ("containerd", pids)
    assert node.gpus_in_pod() == ["/dev/nvidia0"]


def a_deleted_runtime_is_installed_again(node):
    version = node.version_of("nvidia-container-toolkit-base")
    node.run("rm /usr/bin/nvidia-container-runtime")
    node.until("test -x /usr/bin/nvidia-container-runtime", 45)
    node.becomes("ready")
    assert (node.gpus_in_pod(), node.version_of("nvidia-container-toolkit-base")) == (
        ["/dev/nvidia0"],
        version,
    )


def a_deleted_library_is_named(node):
    node.hold()
    node.run("rm /usr/lib/x86_64-linux-gnu/libnvidia-ml.so.*.*")
    assert "libnvidia-ml.so.580" in node.refused(code=59)


def test_a_node_serves_until_envvar_is_in_force_and_then_minds_its_files(boot):
    node = boot(T4, baked=True)
    node.start(CDI)

    an_owed_restart_of_containerd_is_no_outage(node)
    node.run("systemctl restart containerd")
    node.until_status(lambda now: now["state"] == "ready" and not now["pendingChange"])
    assert "=envvar" in node.show(PLUGIN_UNIT, "Environment")
    a_deleted_runtime_is_installed_again(node)
    a_deleted_library_is_named(node)
