"""containerd, CDI, device links and persistence."""

import pytest

from tests.scenarios.operator import ENVVAR, ND_A100, PLUGIN_UNIT, T4

CONFIG = "/etc/containerd/config.toml"
CRI = 'plugins."io.containerd.grpc.v1.cri"'


def put_back(node, text):
    """Gives containerd this file again, with no agent to edit it before the next case is set up."""
    node.run("systemctl stop nodeagent")
    node.write(CONFIG, text)


def files_that_containerd_would_refuse_are_found_out_before_a_restart(node):
    before, pids = node.read(CONFIG), node.pids("containerd")
    main = before.replace("version = 2", 'version = 2\nimports = ["/etc/containerd/conf.d/*.toml"]')
    node.write(CONFIG, main)
    node.write("/etc/containerd/conf.d/99-nvidia.toml", "version = 4\n[plugins.cri]\nenable_cdi = true\n")

    assert "left alone" in node.refused(code=89)

    assert (node.read(CONFIG), node.pids("containerd")) == (main, pids)
    put_back(node, before)


def a_setting_that_stops_the_cri_plugin_is_foreseen_and_costs_no_restart(node):
    before, pids = node.read(CONFIG), node.pids("containerd")
    node.run(f"sed -i '/sandbox_image/a systemd_cgroup = true' {CONFIG}")

    assert "systemd_cgroup" in node.preflight_error()["message"]
    assert "systemd_cgroup" in node.refused(code=89)
    assert node.pids(*pids) == pids

    node.run("systemctl restart containerd")
    assert "could not load its CRI plugin: invalid plugin config" in node.refused(code=89)
    put_back(node, before)
    node.run("systemctl restart containerd")


def the_old_file_is_restored_when_containerd_does_not_come_back(node):
    before = node.read(CONFIG)
    node.fault("containerd")

    node.refused(code=89)

    assert node.read(CONFIG) == before
    assert node.run("ctr version").returncode == 0


def a_containerd_without_cdi_that_may_not_be_edited_is_named(node):
    node.start({"toolkit": {"enabled": False}}, "--wait=driver")
    node.lift("containerd")
    node.run("systemctl start kubelet")

    error = node.becomes("failed")["error"]

    assert error["code"] == 94
    assert "enable_cdi" in error["message"]
    assert "default_runtime_name" in error["message"]
    assert node.show(PLUGIN_UNIT, "ActiveState") == "inactive"


def a_restart_that_would_take_kubelet_with_it_is_owed_instead(node):
    node.write("/etc/systemd/system/kubelet.service.d/x.conf", "[Unit]\nRequires=containerd.service\n")
    node.run("systemctl daemon-reload")
    pids = node.pids("kubelet", "containerd")

    assert "would take kubelet.service with it" in node.refused({}, code=92)

    assert node.pids(*pids) == pids
    node.run("systemctl restart containerd")
    node.until_status(lambda status: status["state"] == "ready" and not status["warnings"])


@pytest.mark.long
def test_containerd_1_gets_cdi_turned_on_once_that_is_safe_and_keeps_runc_as_its_default(boot):
    node = boot(T4, baked=True, containerd=1, kubelet=False)

    files_that_containerd_would_refuse_are_found_out_before_a_restart(node)
    a_setting_that_stops_the_cri_plugin_is_foreseen_and_costs_no_restart(node)
    the_old_file_is_restored_when_containerd_does_not_come_back(node)
    a_containerd_without_cdi_that_may_not_be_edited_is_named(node)
    a_restart_that_would_take_kubelet_with_it_is_owed_instead(node)

    assert 'default_runtime_name = "runc"' in node.read(CONFIG)
    assert (node.gpus_in_pod(), node.gpus_in_pod("greedy")) == (["/dev/nvidia0"], [])


def test_the_edit_goes_into_the_import_that_wins_of_the_file_that_the_unit_names(boot):
    node = boot(T4, baked=True, containerd=1)
    before = node.read(CONFIG)
    main = 'version = 2\nimports = ["conf.d/*.toml"]\n' + f'[{CRI}]\nsandbox_image = "hidden"\n'
    node.write("/etc/site/conf.d/10-site.toml", before)
    node.write("/etc/site/main.toml", main)
    unit = "[Service]\nExecStart=\nExecStart=containerd --config /etc/site/main.toml\n"
    node.write("/etc/systemd/system/containerd.service.d/x.conf", unit)
    node.run("systemctl daemon-reload; systemctl restart containerd")

    node.start()

    assert (node.read(CONFIG), node.read("/etc/site/main.toml")) == (before, main)
    edited = node.read("/etc/site/conf.d/10-site.toml")
    assert ("nvidia" in edited, "# The node has no registry" in edited) == (True, True)
    assert "T4" in node.run_gpu_pod()


def test_a_read_only_file_that_a_variable_names_is_replaced_by_a_copy_until_reset(boot):
    node = boot(T4, os="acl", containerd=1)
    original = node.read("/usr/share/containerd/config.toml")

    node.start()

    assert node.gpus_in_pod() == ["/dev/nvidia0"]
    assert node.read("/usr/share/containerd/config.toml") == original
    assert CONFIG in node.show("containerd", "Environment")
    assert node.out("ls / | grep CONTAINERD") == ""
    node.run("nodeagent reset")
    assert node.out("ls /etc/containerd") == ""
    assert "/usr/share/containerd/config.toml" in node.show("containerd", "Environment")


def persistence_starts_before_the_first_probe(node):
    node.delay("nvml", 300)

    assert node.start()["error"] is None

    # The toolkit's refresh unit does not wait for persistence, and may still be in that delay.
    node.run("systemctl stop nvidia-cdi-refresh")


def a_stale_cdi_specification_is_made_again_and_the_failed_refresh_cleared(node):
    good = node.read("/var/run/cdi/nvidia.yaml")
    node.run("systemctl stop nodeagent")
    node.fault("cdi")
    # On a busy machine its restarts are too slow to reach the start limit, so it would never fail.
    node.write("/run/systemd/system/nvidia-cdi-refresh.service.d/once.conf", "[Service]\nRestart=no\n")
    node.run("systemctl daemon-reload; systemctl start nvidia-cdi-refresh", check=False)
    node.until("systemctl show -p ActiveState nvidia-cdi-refresh | grep failed")
    node.lift("cdi")
    node.write("/var/run/cdi/nvidia.yaml", good.replace("major: 1", "major: 509"))

    node.start()

    assert "wrong numbers for /dev/nvidia" in node.journal()
    assert node.read("/var/run/cdi/nvidia.yaml") == good
    assert node.out("systemctl --failed --no-legend") == ""


def containerd_2_gets_a_file_that_it_follows_whatever_it_had(node):
    node.write("/etc/containerd/conf.d/10-unread.toml", node.read(CONFIG))
    node.write(CONFIG, "# Nothing but a comment.\n")
    node.run("systemctl restart containerd")

    node.start(ENVVAR)

    assert "# Nothing but a comment." in node.read(CONFIG)
    assert node.run('containerd config dump | grep "default_runtime_name = .nvidia"').stdout
    assert "nvidia" not in node.read("/etc/containerd/conf.d/10-unread.toml")


def test_persistence_cdi_and_containerd_2_are_set_up_before_there_is_a_kubelet(boot):
    node = boot(ND_A100, kubernetes=False, baked=True)

    persistence_starts_before_the_first_probe(node)
    a_stale_cdi_specification_is_made_again_and_the_failed_refresh_cleared(node)
    containerd_2_gets_a_file_that_it_follows_whatever_it_had(node)


def test_the_dev_char_links_exist_before_the_first_reload_on_a_loaded_driver(boot):
    node = boot(T4, preinstalled="proprietary")
    # systemd runs its generators at every reload.
    node.write(
        "/run/systemd/system-generators/look", "#!/bin/sh\nls /dev/char | grep -c ^195: >> /run/looks\n"
    )
    node.run("chmod +x /run/systemd/system-generators/look; rm -f /dev/char/195:*")

    node.start()

    looks = node.read("/run/looks").split()
    assert 1 <= len(looks) <= 2
    assert "0" not in looks
    assert node.out("readlink /dev/char/195:255") == "../nvidiactl"
    assert "PASS_DEVICE_SPECS=true" in node.show(PLUGIN_UNIT, "Environment")


def test_a_slow_driver_is_waited_for_with_one_probe_at_a_time(boot):
    node = boot(ND_A100, preinstalled="open", kubernetes=False)
    node.run("systemctl stop nvidia-persistenced")
    node.delay("nvml", 4)
    node.start(None, "--wait=none")

    count = "pgrep -cf 'nvml.(cuda_)?chil[d]'"
    node.run(f"while sleep 0.1; do {count}; [ ! -e /run/end ] || break; done > /run/counts 2>&1 &")
    node.run("nodeagent wait --for driver --timeout 90 && touch /run/end")

    assert max(node.read("/run/counts").split()) == "1"
    assert node.journal("-u nodeagent -p err") == ""
