"""A host that works against the agent. The VM's test has the clock that jumps."""

import json

import pytest

from nodeagent.model.errors import Cause
from tests.scenarios.operator import PLUGIN_UNIT, T4

HOME = "/var/lib/nodeagent"
FULL = f"mkdir -p {HOME}; mount -t tmpfs -o size=4k full {HOME}; echo > {HOME}/ballast"
READ_ONLY = "mount --bind /var /var; mount -o remount,bind,ro /var"
RECORDS = ("state", "faults", "upgrade", "containerd-backup", "containerd-original")


@pytest.mark.parametrize("blow", ["daemon-reexec", "restart dbus"])
def test_a_bring_up_outlasts_systemd_and_dbus_coming_and_going_in_every_step(boot, blow):
    node = boot(T4, kubernetes=False)
    node.delay("dkms", 1)
    node.start(None, "--wait=none")
    node.write("/run/systemd/system/dbus.service.d/x.conf", "[Unit]\nStartLimitIntervalSec=0\n")
    node.run("systemctl daemon-reload")
    daemon = node.pids("nodeagent")

    node.run(f"until grep -q ^cuInit /var/log/lab/calls; do systemctl {blow}; sleep 0.7; done")

    node.until("nodeagent wait --for driver")
    node.await_packages()
    assert (node.pids("nodeagent"), node.out("dpkg --audit")) == (daemon, "")
    assert len(node.calls("postinst nvidia-dkms")) == 1


def test_a_var_that_takes_no_writes_is_named_and_costs_a_working_node_nothing(boot):
    node = boot(T4, control_plane=True, baked=True)
    node.run(f"{FULL}; {READ_ONLY}")  # The second mount hides the first.
    assert HOME in node.refused(code=Cause.FILE_ACCESS_FAILED.code)
    node.run("umount --lazy /var")
    status = node.until_status(lambda now: (now["error"] or {}).get("code") == Cause.DISK_FULL.code)
    assert (status["state"], HOME in status["error"]["message"]) == ("failed", True)

    node.run(f"umount --lazy {HOME}")

    node.becomes("ready")
    pids = node.pids(PLUGIN_UNIT, "containerd")
    for spoil, mount in ((FULL, HOME), (READ_ONLY, "/var")):
        node.run(f"{spoil}; systemctl restart nodeagent; nodeagent wait --for ready --timeout 4", check=False)
        node.has_allocatable(1)
        node.run(f"umount --lazy {mount}")
        assert (node.start()["state"], node.pids(*pids)) == ("ready", pids)


def damaged_records_are_set_aside_and_newer_ones_are_refused_and_kept(node):
    pids = node.pids(PLUGIN_UNIT, "containerd", "nvidia-persistenced")

    for damage in ("\0" * 200, "[]", '{"version": 1, "size": 7, "faults": 7, "until": []}', "[" * 100_000):
        for name in RECORDS:
            node.write(f"{HOME}/{name}.json", damage)
        assert node.start()["state"] == "ready", damage[:50]
    assert node.read(f"{HOME}/state.json.damaged") == "\0" * 200

    node.write(f"{HOME}/pause.json", "\0" * 20)
    node.refused(code=Cause.PAUSED.code)
    node.run("nodeagent resume")

    node.run("systemctl stop nodeagent")
    node.write(f"{HOME}/state.json", newer := json.dumps({"version": 2, "gpus": "new"}))
    node.run("systemctl start nodeagent")
    assert "from a later release" in node.becomes("failed")["error"]["message"]
    assert "from a later release" in node.refused(code=108)
    assert (node.read(f"{HOME}/state.json"), node.pids(*pids)) == (newer, pids)


def starts_at_once_share_one_bring_up(node):
    node.write("/root/c.json", "{}")

    codes = node.out("for _ in 1 2 3; do (nodeagent start --config /root/c.json >&2; echo $?) & done; wait")

    assert codes.split() == ["0"] * 3
    assert (len(node.calls("postinst nvidia-dkms")), node.journal().count("is starting")) == (1, 1)


READ_LOCKS = """
import fcntl, glob, os, signal
for name in glob.glob("/run/nodeagent/*lock*", include_hidden=True):
    if os.access(name, os.R_OK) and not os.fork():
        fcntl.lockf(os.open(name, os.O_RDONLY), fcntl.LOCK_SH)  # It waits for a lock that is held.
        break
signal.pause()
"""


def another_user_can_neither_hold_the_agent_down_nor_aim_its_writes(node):
    nobody, collector = (
        "setpriv --reuid=nobody --regid=nogroup --clear-groups",
        "/var/lib/prometheus/node-exporter",
    )
    node.run(f"install -d -o nobody {collector}; umask 077; echo secret > /root/file")
    node.run(f"{nobody} ln -sf /root/file {collector}/nodeagent.prom")
    node.write("/tmp/locks.py", READ_LOCKS)
    node.run("systemd-run -q -u squatter --uid=nobody /usr/lib/lab/python/bin/python3 /tmp/locks.py")
    node.until("[ $(pgrep -cu nobody -f locks.py) = 3 ]")

    node.run("systemctl kill --signal=KILL nodeagent; systemctl stop nodeagent")
    assert node.out(f"{nobody} nodeagent status").startswith("stopped")
    node.start()

    assert node.out(f"{nobody} nodeagent status").startswith("ready")
    assert node.out("stat -c %a /root/file; cat /root/file").split() == ["600", "secret"]
    assert "nodeagent_" in node.read(f"{collector}/nodeagent.prom")
    assert json.loads(node.out(f"{nobody} nodeagent plan -o json"))["driver"]["version"]


@pytest.mark.long
def test_rival_starts_another_user_and_damaged_records_do_not_stop_a_node(boot):
    node = boot(T4)

    starts_at_once_share_one_bring_up(node)
    another_user_can_neither_hold_the_agent_down_nor_aim_its_writes(node)
    node.run("systemctl stop squatter")
    damaged_records_are_set_aside_and_newer_ones_are_refused_and_kept(node)
