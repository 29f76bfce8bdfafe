"""What a host puts in the way of an install, and that `preflight` foresees it."""

import json

import pytest

from tests.scenarios.operator import T4
from tests.scenarios.test_packages import HOLD_LOCK

FILES = "find /etc /var/lib /var/cache /var/log/apt -xdev -type f -printf '%p %C@\\n' | sort"
NOBODY = "setpriv --reuid=65534 --regid=65534 --clear-groups"
TWO_KEYS = "deb [signed-by=/usr/share/keyrings/{}.gpg] http://127.0.0.1:8080/third-party stable main\n"
BUILT_WITH_GCC_12 = 'CONFIG_CC_VERSION_TEXT="x86_64-linux-gnu-gcc-12 (Ubuntu 12.3.0-1ubuntu1~22.04) 12.3.0"\n'


def foreseen(node, prefix=""):
    """The number and the message of preflight's error."""
    error = json.loads(node.out(f"{prefix} nodeagent preflight -o json"))["error"]
    return (error["code"], error["message"]) if error else (0, "")


def preflight_tries_the_transaction_and_changes_nothing(node):
    before = node.out(FILES)
    assert (foreseen(node), foreseen(node, NOBODY)) == ((0, ""), (0, ""))
    assert node.out(FILES) == before

    node.run("mv /etc/apt/sources.list.d/distribution.list /root")
    code, message = foreseen(node)
    assert (code, "no repository has linux-headers-" in message) == (10, True)
    node.run("mv /root/distribution.list /etc/apt/sources.list.d")

    node.write("/root/tool/DEBIAN/control", "Package: tool\nVersion: 1\nArchitecture: all\nConflicts: dkms\n")
    node.run("dpkg-deb --build /root/tool && dpkg --install /root/tool.deb")
    assert foreseen(node) == (9, "refused, because apt would also remove tool")
    node.run("dpkg --remove tool")

    for name in ("one", "other"):
        node.write(f"/etc/apt/sources.list.d/{name}.list", TWO_KEYS.format(name))
    code, message = foreseen(node)
    assert (code, "one.list" in message, "other.list" in message) == (99, True, True)
    assert node.refused(code=99) == message
    node.run(
        "systemctl stop nodeagent; rm /etc/apt/sources.list.d/one.list /etc/apt/sources.list.d/other.list"
    )


def too_little_room_is_found_out(node):
    for place, spoil, why in (
        ("/var/lib/nodeagent", "size=4k && cat /dev/zero > /var/lib/nodeagent/full", "No space left"),
        ("/tmp", "size=20m", "/tmp needs 200 MiB and has"),
    ):
        node.run(f"mount -t tmpfs tmpfs {place} -o {spoil}", check=False)

        assert why in node.refused(code=54)

        node.run(f"systemctl stop nodeagent; umount {place}")


def a_corrupt_package_is_a_failed_download(node):
    for damage in ("corrupt", "truncate"):
        node.fault("download", damage)

        node.refused({"timeouts": {"downloadSeconds": 1}}, code=83)

    node.run("systemctl stop nodeagent")
    node.lift("download")


def add_what_must_do_no_harm(node):
    """A dead source, the host's own entry for NVIDIA's repository, a noexec /tmp and a missing compiler."""
    same = "deb [signed-by=/etc/other.gpg] http://127.0.0.1:8080/nvidia/ubuntu2204/x86_64/ /"
    node.write("/etc/apt/sources.list.d/theirs.list", f"{same}\ndeb http://127.0.0.2:9/gone stable main\n")
    node.run("mount -t tmpfs -o noexec tmpfs /tmp")
    node.write(f"/boot/config-{node.out('uname -r')}", BUILT_WITH_GCC_12)


def a_lock_held_too_long_has_its_own_number_and_its_holder_lives(node):
    node.run(HOLD_LOCK)
    holder = node.pids("unattended-upgrades")

    message = node.refused({"timeouts": {"packageLockSeconds": 3}}, code=55)

    assert f"pid {holder['unattended-upgrades']} " in message
    assert node.pids(*holder) == holder
    node.run("systemctl stop unattended-upgrades")
    assert node.becomes("waiting: waiting for kubelet")


@pytest.mark.long
def test_no_package_changes_until_the_last_obstacle_is_gone(boot):
    node = boot(T4, os="ubuntu-22.04", kubernetes=False)

    preflight_tries_the_transaction_and_changes_nothing(node)
    too_little_room_is_found_out(node)
    a_corrupt_package_is_a_failed_download(node)
    assert node.calls("postinst") == []

    add_what_must_do_no_harm(node)
    a_lock_held_too_long_has_its_own_number_and_its_holder_lives(node)

    assert node.await_packages()["error"] is None
    assert node.version_of("gcc-12")
