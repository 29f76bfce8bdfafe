"""The daemon, the gate and `start`."""

import json

from tests.scenarios.operator import PLUGIN_UNIT, T4

UNITS = ("kubelet", "containerd", "nodeagent", PLUGIN_UNIT, "nvidia-fabricmanager", "nvidia-persistenced")
FILES = (
    "find /etc /usr/local /var/lib/nodeagent /var/lib/dpkg /run/cdi /dev/char -printf '%p %i %C@\\n' | sort"
)


def a_killed_daemon_is_never_shown_as_ready_and_stopping_it_stops_nothing(node):
    pids = node.pids(*(unit for unit in UNITS if unit != "nodeagent"))
    node.write("/run/systemd/system/nodeagent.service.d/x.conf", "[Service]\nRestart=no\n")

    node.run("systemctl daemon-reload; systemctl kill -s KILL nodeagent")

    assert node.becomes("stopped")["conditions"][0]["status"] == "Unknown"
    assert node.run("nodeagent wait --for ready", check=False).returncode == 105
    assert node.pids(*pids) == pids


def test_a_second_start_and_a_restarted_agent_write_reload_and_restart_nothing(boot):
    node = boot()
    node.start({"driver": {"version": 580}})

    def snapshot():
        work = [
            len(node.calls(name)) for name in ("archive", "imds", "postinst", "nvidia-ctk cdi", "modprobe")
        ]
        return node.out(FILES), node.journal("_PID=1 -o cat -g Reload"), work

    before, pids = snapshot(), node.pids(*UNITS)

    assert node.start({"driver": {"version": 580}})["state"] == "ready"
    assert node.start()["state"] == "ready"
    assert (snapshot(), node.pids(*UNITS)) == (before, pids)

    node.run("systemctl restart nodeagent; nodeagent wait --for ready --timeout 60")
    del pids["nodeagent"]
    assert (snapshot(), node.pids(*pids)) == (before, pids)

    a_killed_daemon_is_never_shown_as_ready_and_stopping_it_stops_nothing(node)


def test_the_gate_opens_on_a_failure_so_that_the_node_still_joins(boot):
    node = boot(T4, control_plane=True, baked=True)
    node.start()
    node.fault("modprobe")

    node.reboot()

    node.await_cluster(registered=True)
    node.until("systemctl is-active kubelet nodeagent-gate | uniq | grep -cx active")
    assert node.becomes("failed")["error"]["code"] == 84


def test_the_gate_opens_for_a_stopped_daemon_and_can_be_switched_off(boot):
    node = boot(T4, kubelet=False)
    node.delay("dkms", 600)
    node.start(None, "--wait=none")
    node.run("systemctl start --no-block kubelet")
    node.until("grep '^dkms .*install' /var/log/lab/calls")
    assert node.show("kubelet", "ActiveState") == "inactive"

    node.run("systemctl stop nodeagent")

    node.until("systemctl is-active kubelet", 30)
    node.start({"kubelet": {"gate": False}}, "--wait=none")
    assert "nodeagent-gate" not in node.show("kubelet", "Wants")


def test_the_watchdog_is_fed_while_nvml_hangs_and_restarts_a_frozen_daemon(boot):
    node = boot(T4, kubernetes=False, baked=True)
    node.write(
        "/etc/systemd/system/nodeagent.service.d/x.conf", "[Service]\nWatchdogSec=10\nWatchdogSignal=KILL\n"
    )
    node.fault("nvml-hang")
    node.refused({"timeouts": {"nvmlSeconds": 12}}, code=63)
    assert node.show("nodeagent", "NRestarts") == "0"
    node.until("systemctl show -p StatusText nodeagent | grep '=failed: '")

    node.run("systemctl kill --kill-whom=main -s STOP nodeagent")

    assert node.until("journalctl -u nodeagent | grep 'Watchdog timeout'")


def events_still_arrive_after_dbus_restarts_and_systemd_reexecutes(node):
    daemon = node.pids("nodeagent")

    for disturbance in ("restart dbus", "daemon-reexec"):
        node.run(f"systemctl {disturbance}")
        node.until("systemctl stop nvidia-persistenced")
        node.until("systemctl is-active nvidia-persistenced", 30)

    assert node.pids("nodeagent") == daemon


def a_bad_configuration_leaves_the_last_good_one_in_force(node):
    node.start({"expectedGpus": 1})
    installed = node.read("/etc/nodeagent/config.json")

    assert "did you mean 'expectedGpus'" in node.refused({"expectedGPU": 1}, code=78)
    assert node.read("/etc/nodeagent/config.json") == installed
    assert node.out("stat -c %a /etc/nodeagent/config.json") == "600"

    node.write("/etc/nodeagent/config.json", "{oops")
    node.run("systemctl reload nodeagent")
    node.until("nodeagent status | grep 'E78 .* the last good configuration stays'")
    assert node.status()["conditions"][1]["status"] == "True"

    node.run("systemctl restart nodeagent && nodeagent wait --for driver")
    assert node.out("stat -c %a /var/lib/nodeagent/last-good-config.json") == "600"
    assert node.start({})["error"] is None


def a_second_start_looks_again_instead_of_trusting_the_last_verdict(node):
    node.fault("nvml-error", 15)

    node.run("sleep 0.5")

    assert "returned 15" in node.refused(code=63)


def test_a_running_daemon_keeps_hearing_keeps_its_configuration_and_looks_again(boot):
    node = boot(T4, kubernetes=False, baked=True)
    node.start()

    events_still_arrive_after_dbus_restarts_and_systemd_reexecutes(node)
    a_bad_configuration_leaves_the_last_good_one_in_force(node)
    a_second_start_looks_again_instead_of_trusting_the_last_verdict(node)


def test_read_only_commands_need_no_root_and_change_nothing(boot):
    node = boot(T4, kubernetes=False)
    before = node.out(FILES)
    assert json.loads(node.out("nodeagent preflight -o json"))["passed"]
    plan = node.out("nodeagent plan -o json")
    assert (json.loads(plan)["sku"], "LAB-SECRET" in plan) == (T4, False)
    assert json.loads(plan)["tagNames"]
    assert node.out(FILES) == before
    node.start({})
    nobody = "setpriv --reuid=65534 --regid=65534 --clear-groups nodeagent"

    assert node.run(f"{nobody} wait --for driver").returncode == 0
    assert json.loads(node.out(f"{nobody} status -o json"))["gpus"]["driver"] == 1
    assert "only root may read" in node.run(f"{nobody} plan").stderr
    assert node.run(f"{nobody} preflight --next-boot --fail-on-warnings").returncode == 0
    assert node.run(f"{nobody} start", check=False).returncode == 106


def test_doctor_sends_a_bare_node_to_start_and_without_root_blames_no_unit_in_error(boot):
    node = boot(T4)
    assert node.out("nodeagent doctor").startswith("E105 ")
    doctor = "setpriv --reuid=65534 --regid=65534 --clear-groups nodeagent doctor --timeout 20"

    for config in (None, {"devicePlugin": {"enabled": False}}):
        node.start(config)

        assert node.run(doctor, check=False).returncode == 0


def test_preflight_exits_with_the_number_that_bring_up_would_meet(boot):
    node = boot(T4, kubernetes=False)
    node.fault("key")

    def preflight(flags=""):
        return node.run(f"nodeagent preflight {flags}", check=False).returncode

    assert preflight() == 56
    assert preflight("--ignore-preflight-errors repositories") == 0
    node.lift("key")
    node.start()
    node.write("/lib/modules/99.0.0/modules.dep", "")
    assert (preflight(), preflight("--next-boot")) == (0, 10)
    node.fault("imds", "down")
    node.run("rm /var/lib/nodeagent/state.json; systemctl stop nodeagent")
    assert (preflight(), preflight("--fail-on-warnings")) == (0, 234)
