import pytest

from nodeagent.health import faults
from nodeagent.health.faults import Fault
from nodeagent.health.ruling import Known, SecondLook, rule
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.gpus import Wear
from nodeagent.nvidia.kernel.xids import Tally
from tests.gpus import h200s
from tests.machines import configured

GPU, OTHER, NVSWITCH = "0000:00:00.0", "0001:00:00.0", "0061:00:00.0"
GONE = Failure(Cause.GPUS_MISSING, "the bus no longer has it", reboot=True)
HEALTH = configured().health
HUNG = Failure(Cause.NVML_HUNG, "no answer", reboot=True)


def found(*kinds, pci=GPU):
    standing = [Fault(kind, kind, pci, "") for kind in kinds]
    return faults.verdicts(standing, [], HEALTH)


def known(*faults, on_bus=(GPU, OTHER), **fields):
    return Known(*faults, on_bus=frozenset(on_bus), **fields)


@pytest.mark.parametrize(
    ("known", "expected"),
    [
        (known(), "clear"),
        (known(found("inforom")), "clear"),
        (known(is_complete=False), "undecided"),
        (known(suspicions=[HUNG]), "undecided"),
        (known(found("reset")), "one, reboot"),
        (known(found("reset"), is_complete=False), "one, reboot"),
        (known(found("drain")), "one"),
        (known(found("unfit")), "one"),
        (known(found("replace", "reset")), "one"),
        (known(found("lost")), "one, reboot"),
        (known(found("lost", "reset"), on_bus=[OTHER]), "one, reboot"),
        (known(found("lost", pci=None)), "all, reboot"),
        (known(gpu_outages={GPU: GONE}, on_bus=[OTHER]), "one, reboot"),
        (known(found("lost", pci=None), gpu_outages={GPU: GONE}, on_bus=[OTHER]), "one, reboot"),
        (known(gpu_outages={GPU: Failure(Cause.FABRIC_NOT_READY, "it has left")}), "one"),
        (known(found("reset", pci=NVSWITCH)), "all, reboot"),
        (known(found("fabric", pci=None)), "all, reboot"),
        (known(outages=[HUNG]), "all, reboot"),
        (known(found("drain"), outages=[HUNG]), "all, reboot"),
        (known(outages=[Failure(Cause.CUDA_INIT_FAILED, "999")]), "all"),
    ],
)
def test_which_gpus_are_barred_and_whether_a_reboot_would_help(known, expected):
    ruling = rule(known)

    if ruling.blocking_failure:
        words = {None: "all", frozenset([GPU]): "one"}[ruling.gpus]
    else:
        words = "clear" if ruling.is_clear else "undecided"
    assert words + (", reboot" if ruling.reboot else "") == expected


def test_each_gpu_is_barred_for_its_own_worst_fault():
    ruling = rule(known([*found("replace", "reset"), *found("drain", pci=OTHER)]))

    causes = {address: failure.cause for address, failure in ruling.reasons.items()}
    assert causes == {GPU: Cause.REPLACE_NODE, OTHER: Cause.GPU_NEEDS_DRAIN}


def test_only_a_state_that_every_look_finds_for_long_enough_is_confirmed():
    second_look = SecondLook()
    looks = [(True, 0), (True, 0), (True, 2), (False, 2.5), (True, 4), (True, 7)]

    assert [second_look.confirms("x", *look, seconds=3) for look in looks] == [False] * 5 + [True]


@pytest.mark.parametrize(
    ("name", "survey", "has_ended"),
    [
        ("memory repair", h200s([], wear=Wear(repair_pending=False)), True),
        ("memory repair", h200s([], wear=Wear(repair_pending=None)), False),
        ("memory repair", None, False),
        ("recovery action", h200s([], wear=Wear(recovery=0)), True),
        ("recovery action", h200s([], wear=Wear(recovery=None)), False),
        ("NVML", h200s([]), True),
        ("NVML", h200s(), False),
        ("Xid 79", h200s([]), False),
        ("row remapping", h200s([]), False),
    ],
)
def test_a_fault_ends_only_when_the_driver_says_so(name, survey, has_ended):
    assert faults.has_ended(Fault("reset", name, GPU, ""), survey, {}) == has_ended


@pytest.mark.parametrize(("actions", "stands"), [("1", True), ("10", False), ("101", True), ("01", True)])
def test_the_drivers_latest_recovery_action_is_the_one_that_counts(actions, stands):
    tally = Tally()
    for position, action in enumerate(actions):
        line = f"NVRM: Xid (PCI:0000:00:00): 154, GPU recovery action changed from 0x9 to 0x{action}"
        tally.add(tally.parse(line), line, position)

    assert bool(faults.in_log(tally.seen, HEALTH)) == stands
    assert faults.has_ended(Fault("reset", "Xid 154", GPU, ""), None, tally.seen) != stands
