"""Recovery actions 3 and 5 end by themselves, so they ask for no reboot and count towards no replacement."""

import json

import pytest

from nodeagent.health import faults
from nodeagent.health.faults import Fault
from nodeagent.model.gpus import Wear
from nodeagent.nvidia.kernel import xids
from tests.gpus import h200s
from tests.hosts import make_host
from tests.machines import configured

HEALTH = configured().health
GPU = "0000:00:00.0"
CHANGED = "NVRM: Xid (PCI:0001:00:00): 154, GPU recovery action changed from 0x0 (None) to "


@pytest.mark.parametrize(
    ("action", "expected"), [(1, [("replace-node", False)]), (3, [("gpu-needs-drain", False)]), (5, [])]
)
def test_only_a_lasting_action_condemns_a_gpu_that_failed_in_earlier_boots(action, expected):
    earlier = [Fault("reset", "Xid 48", GPU, "", 48, boot_id) for boot_id in "ab"]
    standing = faults.in_survey(h200s([], wear=Wear(recovery=action)), [GPU])

    found = faults.verdicts(standing, earlier, HEALTH)

    assert [(failure.cause.label, failure.reboot) for _, failure in found] == expected


@pytest.mark.parametrize(("action", "code"), [("0x3 (Drain P2P)", 0), ("0x5 (Recover IMEX)", 0), ("0x1", 93)])
def test_the_xid_that_announces_a_passing_action_is_no_fault(doctor, tmp_path, action, code):
    (tmp_path / "log").write_text(CHANGED + action)

    assert doctor("--kernel-log", tmp_path / "log")[0] == code


@pytest.mark.parametrize(
    ("name", "evidence", "code"),
    [
        ("recovery action", "the driver asks for a recovery of its IMEX domain", 0),
        ("recovery action", "the driver asks for a drain of peer traffic", 0),
        ("Xid 154", CHANGED + "0x5 (Recover IMEX)", 0),
        ("recovery action", "the driver asks for a GPU reset", 248),
    ],
)
def test_passing_actions_in_an_earlier_releases_ledger_do_not_count(doctor, tmp_path, name, evidence, code):
    noted = [
        {"kind": "reset", "name": name, "pci": "0001:00:00.0", "evidence": evidence, "bootId": boot}
        for boot in "abc"
    ]
    ledger = json.dumps({"version": 1, "faults": noted})
    make_host(
        tmp_path, files={"var/lib/nodeagent/faults.json": ledger, "proc/sys/kernel/random/boot_id": "c"}
    )

    assert doctor("--root", tmp_path)[0] == code


@pytest.mark.parametrize(("number", "passes"), [(163, True), (164, True), (167, False), (250, False)])
def test_a_gpu_comes_back_after_a_listed_warning_and_not_after_an_unknown_xid(number, passes):
    assert xids.passes(xids.Event("xid", GPU, number), HEALTH) == passes
