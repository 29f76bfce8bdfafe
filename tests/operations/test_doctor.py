"""`doctor` on copies of a host's files, and on logs from tickets."""

import gzip
import lzma
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodeagent.operations.bundle.secrets import scrub
from nodeagent.system.packages import history
from tests.machines import write_tree

LOST = "[ 9.1] NVRM: Xid (PCI:0001:00:00): 79, pid='<unknown>', GPU has fallen off the bus.\n"
MILD = "[ 3.0] NVRM: Xid (PCI:0002:00:00): 31, pid=7, name=python, Ch 00000008\n"
APT = """
Start-Date: 2026-08-03  02:40:11
Commandline: /usr/bin/unattended-upgrade
Upgrade: curl:amd64 (1, 2), libnvidia-compute-550:amd64 (550.90.07-0ubuntu1, 550.107.02-0ubuntu1)
End-Date: 2026-08-03  02:41:00

Start-Date: 2026-08-04  09:00:00
Commandline: apt-get install nvidia-container-toolkit
Install: nvidia-container-toolkit:amd64 (1.20.0-1), libnvidia-container1:amd64 (1.20.0-1)
"""


def host(root, loaded="550.107.02", library="550.107.02", device="0x2331", owner="nvidia", **files):
    gpu = {"vendor": "0x10de", "device": device, "class": "0x030200"}
    tree = {f"sys/bus/pci/devices/0001:00:00.0/{name}": text for name, text in gpu.items()}
    tree["etc/os-release"] = 'ID=ubuntu\nVERSION_ID="24.04"\n'
    if loaded:
        tree["proc/driver/nvidia/version"] = (
            f"NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  {loaded}  R"
        )
    if library:
        tree[f"usr/lib/libnvidia-ml.so.{library}"] = ""
    write_tree(root, tree | {name.replace("__", "/"): text for name, text in files.items()})
    if library:
        (root / "usr/lib/libnvidia-ml.so.1").symlink_to(f"libnvidia-ml.so.{library}")
    os.symlink(f"../../drivers/{owner}", root / "sys/bus/pci/devices/0001:00:00.0/driver")
    return root


def test_a_log_that_cannot_be_read_is_never_healthy(doctor, tmp_path):
    (tmp_path / "packed").write_bytes(lzma.compress(LOST.encode()))
    (tmp_path / "other").write_text("hello")

    assert "unpack" in doctor("--kernel-log", tmp_path / "packed")[1]["error"]["message"]
    assert doctor("--kernel-log", tmp_path / "other")[1]["healthy"] is False


def test_a_background_update_is_named_beside_the_versions(doctor, tmp_path):
    write_tree(host(tmp_path, loaded="550.90.07"), {"var/log/apt/history.log": APT})

    code, report = doctor("--root", tmp_path)

    [finding] = report["findings"]
    assert (code, finding["message"][:48]) == (59, "loaded 550.90.07 · on disk none · library 550.10")
    assert finding["evidence"][0].startswith(
        "changed by unattended-upgrade at 2026-08-03 02:40:11: upgrade libnvidia"
    )


@pytest.mark.parametrize(
    ("machine", "code", "words"),
    [
        ({}, 0, ""),
        ({"owner": "nouveau", "loaded": None, "library": None}, 47, "nouveau owns 0001:00:00.0"),
        ({"owner": "vfio-pci", "loaded": None}, 47, "bound to vfio-pci"),
        ({"device": "0x1db4"}, 19, "V100 (Volta) cannot run the open module"),
        ({"loaded": None}, 10, "has no NVIDIA module"),
        ({"loaded": None, "library": None}, 84, "no driver is installed"),
        ({"var__log__dmesg": MILD + LOST, "loaded": "550.90.07"}, 93, "fallen off the bus"),
        ({"etc__nodeagent__config.json": "{"}, 78, "config.json"),
    ],
)
def test_the_root_cause_comes_first_and_alone(doctor, tmp_path, machine, code, words):
    write_tree(host(tmp_path, **machine), {})

    found, report = doctor("--root", tmp_path)

    errors = [each["message"] for each in report["findings"] if each["severity"] == "error"]
    assert (found, report["healthy"], len(errors)) == (code, not code, int(bool(code)))
    assert words in "".join(errors)


def test_an_empty_root_is_not_called_healthy(doctor, tmp_path):
    code, report = doctor("--root", tmp_path)

    assert (code, report["healthy"], report["unknown"]) == (0, False, ["the PCI bus"])


@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: gzip.compress(text.encode()),
        lambda text: b"\xff\x00 junk\n" + text.replace("[", "> [").encode(),
    ],
)
def test_a_log_from_a_ticket_is_read_as_people_save_it(doctor, tmp_path, save):
    (tmp_path / "log").write_bytes(save(MILD + LOST + MILD))

    code, report = doctor("--kernel-log", tmp_path / "log")

    found = [(each["severity"], each["pci"], each["xid"]) for each in report["findings"]]
    assert (code, found) == (93, [("error", "0001:00:00.0", 79), ("info", "0002:00:00.0", 31)])


@pytest.mark.parametrize(
    ("text", "code", "severity"),
    [
        (MILD, 0, "info"),
        (LOST + "-- Boot 5e1c --\n" + "NVRM: loading NVIDIA\n", 0, "warning"),
        (("Linux version 6.8\n" + LOST) * 3, 248, "error"),
        ("NVRM: API mismatch: the client has the version 580.1, but\n", 59, "error"),
    ],
)
def test_only_the_last_boots_faults_stand_and_one_that_returns_condemns_the_node(
    doctor, tmp_path, text, code, severity
):
    (tmp_path / "log").write_text(text)

    found, report = doctor("--kernel-log", tmp_path / "log")

    assert (found, report["findings"][0]["severity"]) == (code, severity)


def test_dnfs_log_names_a_transaction_too():
    log = "2026-08-03T02:40:11+0000 SUBDEBUG Upgrade: nvidia-driver-cuda-3:580.1-1.x86_64\n"

    assert history.parse_dnf(log).startswith("dnf at 2026-08-03T02:40:11+0000: upgrade nvidia-driver-cuda")


@given(
    st.from_regex(r"[A-Za-z0-9]{8,20}", fullmatch=True).map(lambda text: f"Zq9{text}"),
    st.sampled_from(
        [
            "proxy http://user:{}@proxy:3128/ failed",
            "https_proxy=user:{}@proxy",
            "Authorization: Bearer {}",
            '"token": "{}"',
            "--client-secret {}",
            "GET https://a/b?sig={}",
            "-----BEGIN EC PRIVATE KEY-----\n{}\n-----END EC PRIVATE KEY-----",
            "eyJhbGciOiJSUzI1NiJ9.{}.c2ln",
            "Authorization: token {}",
            "AccountKey={};",
            "http://user:a/{}@proxy",
        ]
    ),
)
def test_a_secret_is_taken_out_of_any_usual_setting(secret, setting):
    assert secret not in scrub(f"before {setting.format(secret)} after")
