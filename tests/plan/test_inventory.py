import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodeagent.model.errors import Failure
from nodeagent.model.facts import KernelModule, PciDevice
from nodeagent.nvidia.driver import driverfiles
from nodeagent.plan import inventory
from nodeagent.system import files, identity
from nodeagent.system.stored import state
from tests.machines import write_tree


def device(address, vendor, number, kind):
    values = {"vendor": vendor, "device": number, "class": kind}
    return {f"sys/bus/pci/devices/{address}/{name}": f"{value}\n" for name, value in values.items()}


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ('NAME="Ubuntu"\r\nID=ubuntu\r\nID_LIKE=debian\r\nVERSION_ID="24.04"\r\n', "ubuntu-24.04"),
        ("# A comment\nID='debian'\n\nVERSION_ID=13", "debian-13"),
        ('ID=azurelinux\nVERSION_ID="3.0"', "azurelinux-3"),
        ('ID=mariner\nVERSION_ID="2.0"', "mariner-2"),
        ("ID=azurelinux\nVARIANT_ID=azurecontainerlinux\nVERSION_ID=3.0.20260809", "acl"),
        ("ID=AzureContainerLinux", "acl"),
        ("ID=azurelinux\nVARIANT_ID=osguard\nVERSION_ID=3.0", "osguard"),
        ('ID=flatcar\nID="flatcar"\nVERSION_ID=4459.0.0', "flatcar"),
        ('ID="rocky"\nID_LIKE="rhel centos fedora"\nVERSION_ID="9.5"', "rhel-9"),
        ('ID="ol"\nID_LIKE="fedora"\nVARIANT_ID="server"\nVERSION_ID="9.5"', "rhel-9"),
        ("", "unknown"),
    ],
)
def test_os_release_names_the_system(text, name):
    assert identity.parse_os_release(text).name == name


@pytest.mark.parametrize(
    ("line", "module"),
    [
        (
            "x86_64 Kernel Module  520.56.06  Thu Oct  6 21:38:55 UTC 2022",
            KernelModule("520.56.06", "proprietary"),
        ),
        ("Open Kernel Module for x86_64  535.98  Release Build  (a@b)", KernelModule("535.98", "open")),
        ("Open Kernel Module for aarch64  540.4.0  Release Build", KernelModule("540.4.0", "open")),
        ("x86_64 Kernel Module", None),
    ],
)
def test_the_version_file_tells_version_and_module(line, module):
    assert (
        driverfiles.parse_version_file(f"NVRM version: NVIDIA UNIX {line}\nGCC version:  112.2.0 \n")
        == module
    )


@given(st.text())
def test_no_text_breaks_the_parsers(text):
    assert identity.parse_os_release(text).name
    assert driverfiles.parse_version_file(text) is None


def test_the_class_tells_gpus_from_switches_and_audio_functions(tmp_path):
    tree = device("0001:00:00.0", "0x10de", "0x2330", "0x030200") | device(
        "0002:00:00.0", "0x10de", "0x22a3", "0x068000"
    )
    tree |= device("0001:00:00.1", "0x10de", "0x1aef", "0x040300") | device(
        "0003:00:00.0", "0x1002", "0x74a1", "0x030200"
    )
    tree |= device("0004:00:00.0", "0x10de", "garbage", "0x030000")
    write_tree(tmp_path, tree)
    (tmp_path / "sys/bus/pci/devices/0001:00:00.0/driver").symlink_to("../../drivers/nouveau")

    facts = inventory.gather(tmp_path)

    assert facts.gpus == (PciDevice("0001:00:00.0", 0x2330, 0, "nouveau"),)
    assert [switch.address for switch in facts.switches] == ["0002:00:00.0"]


def test_the_kernels_own_files_can_be_read():
    assert files.read("/proc/sys/kernel/osrelease") == f"{os.uname().release}\n"


def test_an_empty_root_is_unknown(tmp_path):
    facts = inventory.gather(tmp_path)

    assert (facts.gpus, facts.kernel, facts.secure_boot, facts.system.name) == (None, None, None, "unknown")


@pytest.mark.parametrize(("value", "on"), [("\x06\0\0\0\x01", True), ("\x06\0\0\0\0", False)])
def test_secure_boot_is_read_from_its_variable(tmp_path, value, on):
    write_tree(tmp_path, {"sys/firmware/efi/efivars/SecureBoot-8be4df61-93ca-11d2-aa0d-00e098032b8c": value})

    assert inventory.gather(tmp_path).secure_boot is on


def test_links_never_lead_out_of_the_root(tmp_path):
    write_tree(
        tmp_path,
        {"usr/lib/os-release": "ID=flatcar", "etc/x": "", "usr/lib64/libnvidia-ml.so.570.211.01": ""},
    )
    (tmp_path / "etc/os-release").symlink_to("../../../../usr/lib/os-release")
    (tmp_path / "usr/lib64/libnvidia-ml.so.1").symlink_to("/usr/lib64/libnvidia-ml.so.570.211.01")
    (tmp_path / "sys").symlink_to("/sys")

    facts = inventory.gather(tmp_path)

    assert (facts.system.name, facts.driver.library, facts.gpus) == ("flatcar", "570.211.01", None)


def test_the_size_that_an_image_carries_is_not_used(tmp_path):
    write_tree(tmp_path, {"etc/machine-id": "builder", "proc/sys/kernel/random/boot_id": "later"})
    size = {"name": "Standard_NC6", "bootId": "earlier", "machine": identity.machine(tmp_path)}
    write_tree(tmp_path, {"var/lib/nodeagent/state.json": json.dumps({"version": 1, "size": size})})
    assert inventory.gather(tmp_path).size == "Standard_NC6"

    write_tree(tmp_path, {"etc/machine-id": "node"})

    assert inventory.gather(tmp_path).size is None


def test_damaged_state_counts_as_empty_and_newer_state_is_refused(tmp_path):
    assert (
        state.load(write_tree(tmp_path, {"var/lib/nodeagent/state.json": '{"driver": "5'})) == state.State()
    )
    with pytest.raises(Failure, match="has format 2"):
        state.load(write_tree(tmp_path, {"var/lib/nodeagent/state.json": '{"version": 2}'}))


def test_a_file_that_is_right_is_not_written_again(tmp_path):
    path = tmp_path / "a/b"

    assert [files.write(path, "x", mode) for mode in (0o644, 0o644, 0o600)] == [True, False, True]
    assert files.listing(path.parent) == ["b"]
