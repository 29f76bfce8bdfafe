"""A new driver.version, and an upgrade that meets an older fault or loses its daemon."""

import json

import pytest

from tests.scenarios.operator import A10, H100, NC_H100, PLUGIN_UNIT
from tests.scenarios.test_upgrades import NEW, OLD, boot_with, command, driver

RECORD = "/var/lib/nodeagent/upgrade.json"


def version(wanted):
    return {"driver": {"version": wanted}}


def write_version(node, wanted):
    node.write("/etc/nodeagent/config.json", json.dumps(version(wanted)))


def pending(node, code):
    """The status of a ready node, once a change is pending with that error."""

    def holds(status):
        error = (status["pendingChange"] or {}).get("error")
        return status["state"] == "ready" and error and error["code"] == code

    return node.until_status(holds, timeout=150)  # It may follow a download, a swap and the way back.


def changed_to(node, wanted):
    def holds(status):
        is_over = not (status["upgrade"] or status["pendingChange"])
        return is_over and (status["state"], status["versions"]["driver"]) == ("ready", wanted)

    return node.until_status(holds, timeout=150)


def unloads(node):
    return sum(line.endswith(" -r nvidia") for line in node.calls("modprobe"))


@pytest.mark.long
def test_a_new_version_on_nvswitches_is_downloaded_under_pods_and_goes_in_after_the_drain(boot):
    node = boot(H100, baked=True)
    node.start()
    node.hold()
    serving = node.pids(PLUGIN_UNIT, "nvidia-fabricmanager")
    mark = len(node.journal())

    assert "stays in use" in node.refused(version("580.999.1"), code=57)
    write_version(node, NEW)
    node.run("systemctl reload nodeagent")

    why = pending(node, 18)["pendingChange"]["error"]["message"]
    assert ("fabricmanager" in why, "needs a reboot" in why) == (False, True)
    assert node.pids(PLUGIN_UNIT, "nvidia-fabricmanager") == serving
    assert "the node is ready" not in node.journal()[mark:]  # It never stopped being so.
    node.run("systemctl stop lab-archive.socket lab-archive.service")
    node.release()
    node.becomes("reboot-required", timeout=150)
    assert node.run("nodeagent doctor", check=False).returncode == 17
    node.fault("bad-driver", NEW)
    node.reboot()

    def is_going_back(status):
        return status["state"] == "reboot-required" and status["upgrade"] == "undoing"

    assert f"driver {NEW} failed with E82" in node.until_status(is_going_back, 150)["error"]["message"]
    node.lift("bad-driver")
    node.reboot()
    pending(node, 251)
    node.refused(code=17)
    node.reboot()

    assert changed_to(node, NEW)["warnings"] == []
    assert "H100" in node.run_gpu_pod()
    assert "repairing" not in node.journal()


@pytest.mark.long
@pytest.mark.parametrize(
    ("sku", "system", "old", "new"),
    [
        pytest.param(NC_H100, "ubuntu-24.04", OLD, NEW, id="apt"),
        pytest.param(NC_H100, "rhel-9", "580.126.20", OLD, id="dnf"),
        pytest.param(NC_H100, "acl", OLD, NEW, id="sysexts"),
        pytest.param(A10, "ubuntu-24.04", "580.178.04", NEW, id="runfile"),
    ],
)
def test_a_bad_version_is_rolled_back_once_and_stays_visible_until_start(boot, sku, system, old, new):
    node = boot_with(boot, old, system, sku)
    node.start(version(old))
    node.fault("bad-driver", new)
    write_version(node, new)

    node.reboot()

    status = pending(node, 251)
    assert ("rolled back" in status["pendingChange"]["message"], status["versions"]["driver"]) == (True, old)
    tried = unloads(node)
    node.run("nodeagent pause; nodeagent resume; systemctl restart nodeagent; systemctl reload nodeagent")
    pending(node, 251)
    assert unloads(node) == tried > 0

    node.lift("bad-driver")
    assert node.start()["versions"]["driver"] == new
    assert command(node, "rollback")["driver"] == old
    node.until_status(lambda status: any(f"driver.version is {new}" in line for line in status["warnings"]))
    assert (driver(node), node.start(version(old))["warnings"]) == (old, [])
    assert "repairing" not in node.journal()


def test_a_user_that_comes_between_the_check_and_the_swap_only_puts_it_off(boot):
    node = boot(NC_H100, baked=True)
    old = node.start()["versions"]["driver"]
    lands = "mkdir /run/landed && systemd-run -qu training -p StandardInput=file:/dev/nvidiactl sleep 600"
    node.write(
        f"/run/systemd/system/{PLUGIN_UNIT}.service.d/lands.conf",
        f"[Service]\nExecStopPost=-sh -c '{lands} && sleep 0.5'\n",
    )
    node.run("systemctl daemon-reload")

    assert "training.service" in command(node, f"upgrade --to {NEW}", 18)["error"]["message"]
    assert (driver(node), node.status()["pendingChange"]) == (old, None)

    node.run("systemctl stop training; rmdir /run/landed")
    assert "training.service" in node.refused(version(NEW), code=18)
    assert (pending(node, 18)["versions"]["driver"], unloads(node)) == (old, 0)
    node.run("systemctl stop training")
    changed_to(node, NEW)
    assert ("E251" in (journal := node.journal()), "repairing" in journal) == (False, False)


def test_an_older_fault_is_not_blamed_on_the_new_driver(boot):
    node = boot(NC_H100, baked=True)
    node.start()
    node.fault("gpu-lost")
    node.refused(code=93)

    assert "before" in command(node, f"upgrade --to {NEW}", 252)["error"]["message"]
    assert unloads(node) == 0

    node.lift("gpu-lost")
    node.run("nodeagent resume --clear-faults")
    node.fault("cdi")
    node.run(f"systemctl stop nodeagent {PLUGIN_UNIT}")
    node.run("rm /var/run/cdi/* /etc/cdi/*", check=False)
    older = node.run("nodeagent start", check=False).returncode

    assert command(node, f"upgrade --to {NEW}")["driver"] == NEW
    assert (node.until_status(lambda status: status["error"])["error"]["code"], unloads(node)) == (older, 1)


def begin_upgrade(node, words):
    node.run(f"(nodeagent {words} --timeout 100; echo exit $?) > /run/said 2>&1 &")
    node.until(f"grep swapping {RECORD}")


def exit_status(node):
    node.until("grep ^exit /run/said", timeout=20)
    return int(node.read("/run/said").split()[-1])


def test_upgrade_and_rollback_end_with_their_daemon_but_not_at_its_restart(boot):
    node = boot(NC_H100, baked=True, kubernetes=False)
    node.start()
    node.delay("modprobe", 3)

    begin_upgrade(node, f"upgrade --to {NEW}")
    node.run("systemctl restart nodeagent; systemctl kill -s KILL nodeagent")
    node.until("grep ^exit /run/said")
    assert exit_status(node) == 0

    for words, blow, code, mending in (
        ("rollback", "systemctl stop nodeagent", 105, "nodeagent start"),
        ("rollback", "nodeagent pause", 250, "nodeagent resume; nodeagent start"),
        (f"upgrade --to {OLD}", "nodeagent reset --keep-driver", 105, "true"),
    ):
        begin_upgrade(node, words)
        node.run(blow)
        assert exit_status(node) == code
        node.run(mending)
