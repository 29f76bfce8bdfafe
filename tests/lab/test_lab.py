"""The rig's own promises: a guest reaches nothing outside itself, and leaves nothing behind."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.lab import Node, image
from tests.lab.guest import Guest
from tests.lab.layers import CHECKOUT

pytestmark = pytest.mark.lab


@pytest.fixture(scope="module")
def node():
    with Node(f"rig-{os.getpid()}", kubernetes=False) as node:
        yield node


def test_both_ends_of_the_only_link_are_inside_the_guest(node):
    links = json.loads(node.run("ip -json link").stdout)

    peers = {link["ifname"]: link.get("link") for link in links if "UP" in link["flags"]}
    assert peers == {"lo": None, "eth0": "nowhere", "nowhere": "eth0"}


@pytest.mark.parametrize("path", ["/proc/sys/kernel", "/proc/sys/vm", "/srv/checkout/nodeagent"])
def test_what_belongs_to_this_machine_is_mounted_read_only(node, path):
    options = node.run(f"findmnt --noheadings --output VFS-OPTIONS --target {path}").stdout

    assert options.splitlines()[-1].startswith("ro,")


def test_the_guests_root_is_not_this_machines_root(node):
    inside, outside, _ = node.read("/proc/self/uid_map").split()

    assert inside == "0" != outside


def test_an_unknown_fault_is_refused(node):
    assert node.run("lab fault gremlins", check=False).returncode == 1


@pytest.mark.parametrize("interrupt", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_boot_leaves_nothing_behind(interrupt):
    image.layers()
    image.built("deb")
    guest = Guest(f"interrupted-{os.getpid()}")
    # A background job inherits SIGINT as ignored.
    command = ["env", "--default-signal", sys.executable, "-m", "tests.lab", "up", guest.name]
    with subprocess.Popen(command, cwd=CHECKOUT) as up:
        while guest.init() is None and up.poll() is None:
            time.sleep(0.02)

        up.send_signal(interrupt)

    assert up.returncode == 130
    assert not guest.cgroup.exists()
    assert not guest.dir.exists()
    assert str(guest.dir) not in Path("/proc/self/mounts").read_text()
