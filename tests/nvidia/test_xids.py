import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodeagent.health import faults
from nodeagent.nvidia.kernel import logs, xids
from nodeagent.nvidia.kernel.xids import Event, Tally
from tests.machines import configured

HEALTH = configured().health


def events(text):
    return list(logs.read(enumerate(text.splitlines()))[-1].tally.seen)


@pytest.mark.parametrize(
    ("text", "pci", "number", "action"),
    [
        (
            "NVRM: Xid (PCI:0000:cb:00): 13, pid='<unknown>', name=<unknown>, Graphics",
            "0000:cb:00.0",
            13,
            "application",
        ),
        ("[ 12.5] NVRM: Xid (PCI:000F:01:00): 109, pid=1797828, name=pt_main", "000f:01:00.0", 109, "reset"),
        (
            "May 1 10:00:00 n kernel: NVRM: Xid (0000:03:00): 14, Channel 00000001",
            "0000:03:00.0",
            14,
            "ignore",
        ),
        ("NVRM: Xid (PCI:000f:01:00): 169, fd8cd000 94000000", "000f:01:00.0", 169, "reset"),
        ("NVRM: Xid (PCI:000f:01:00): 163, PSHC disengaged due to timeout", "000f:01:00.0", 163, "ignore"),
        ("NVRM: Xid (PCI:000f:01:00): 250, from a later driver", "000f:01:00.0", 250, "warn"),
        ("NVRM: Xid (PCI:0000:91:00): 79, GPU has fallen off the bus.", "0000:91:00.0", 79, "lost"),
        ("NVRM: Xid (PCI:0001:00:00 GPU-I:05): 94, pid=7194, Contained", "0001:00:00.0", 94, "application"),
        (
            "NVRM: Xid (PCI:0009:01:00): 154, GPU recovery action changed from 0x0 (None) to 0x4 (D",
            "0009:01:00.0",
            154,
            "reset",
        ),
        (
            "NVRM: Xid (PCI:0009:01:00): 154, GPU recovery action changed from 0x1 (R) to 0x0 (None)",
            "0009:01:00.0",
            154,
            "ignore",
        ),
        ("NVRM: Xid (PCI:0000:04:00): 145, RLW_CTRL Nonfatal XC0 i0 Link 00", "0000:04:00.0", 145, "ignore"),
        ("NVRM: Xid (PCI:0000:04:00): 145, RLW_CTRL Fatal XC0 i0 Link 00", "0000:04:00.0", 145, "reset"),
        ("nvidia-nvswitch0: SXid (PCI:0000:00:00.0): 20034, Fatal, Link 30", "0000:00:00.0", 20034, "reset"),
        (
            "nvidia-nvswitch1: SXid (PCI:0000:0a:00.0): 22013, Non-fatal, Link 57",
            "0000:0a:00.0",
            22013,
            "ignore",
        ),
        ("nvidia-nvswitch1: SXid (PCI:0000:0a:00.0): 22013, Data {0x00}", "0000:0a:00.0", 22013, "ignore"),
        ("nvidia-nvswitch1: SXid (PCI:0000:0a:00.0): 23001, Non-fatal", "0000:0a:00.0", 23001, "reset"),
        (
            "NVRM: The NVIDIA GPU 0000:18:00.0\nNVRM: (PCI ID: 10de:2901) installed in this system has\n"
            "NVRM: fallen off the bus and is not responding to commands.",
            "0000:18:00.0",
            79,
            "lost",
        ),
    ],
)
def test_each_spelling_gives_the_gpu_the_number_and_the_action(text, pci, number, action):
    [event] = events(text)

    assert (event.pci, event.number, xids.action_of(event, HEALTH)) == (pci, number, action)


def test_the_configuration_overrides_the_catalog_also_for_the_plugin():
    rules = [{"numbers": [109], "action": "ignore"}, {"numbers": [94, 999], "action": "replace"}]
    settings = configured({"health": {"xids": rules}}).health

    harmless = xids.numbers_for(xids.HARMLESS, settings)

    assert (109 in harmless, 94 in harmless, xids.numbers_for(("replace",), settings)) == (
        True,
        False,
        [94, 999],
    )


@given(
    st.text(), st.integers(0, 0xFFFF), st.integers(0, 999), st.text(st.characters(exclude_characters="\n"))
)
def test_no_text_around_an_xid_changes_its_gpu_or_number(noise, domain, number, rest):
    tally = Tally()
    tally.parse(noise)

    event = tally.parse(f"NVRM: Xid (PCI:{domain:04X}:00:00): {number}, {rest}")

    assert (event.pci, event.number) == (f"{domain:04x}:00:00.0", number)


def test_a_tally_stops_growing_and_still_takes_a_fault_that_matters():
    tally = Tally()
    for number in range(1000, 6000):
        tally.add(Event("xid", "a", number), "x", number)

    tally.add(Event("xid", "a", 79), "gone", 6000)

    assert len(tally.seen) < 2500
    assert [fault.kind for fault in faults.in_log(tally.seen, HEALTH)] == ["lost"]
