"""The daemon's loop, with no guest."""

import pytest

from nodeagent.daemon.loop import RELOAD
from nodeagent.model import paths
from nodeagent.system.stored import records, store
from tests.daemon.test_rules import TYPO, good
from tests.daemon.world import World


@pytest.fixture
def world(tmp_path, monkeypatch):
    world = World(tmp_path, monkeypatch)
    world.configure(good())
    world.run(5)
    assert world.status()["state"] == "ready"
    return world


@pytest.mark.parametrize("record", [None, "{oops", '{"version": 1, "files": 7}'])
def test_with_no_good_configuration_the_node_is_told_and_a_corrected_file_is_enough(world, record):
    world.configure(TYPO)
    paths.LAST_GOOD_CONFIG.unlink()
    if record:
        paths.LAST_GOOD_CONFIG.write_text(record)

    world.boot()
    world.run(5)

    assert (world.news.status, world.news.reason, world.plugin_runs) == (
        "False",
        "InvalidConfiguration",
        False,
    )
    paths.CONFIG.write_text(good())
    world.run(15)
    assert world.status()["state"] == "ready"


def test_a_machine_that_the_planner_refuses_is_still_watched(world, monkeypatch):
    monkeypatch.setattr("nodeagent.plan.decide.choose_driver", lambda *_: 1 / 0)
    world.tell(RELOAD)
    world.run(5)
    assert (world.status()["error"]["code"], world.plugin_runs) == (1, True)

    world.log_xid(79)
    world.run(5)

    assert sorted(world.harms) == ["cordon", "reboot", "withheld"]


def test_facts_that_cannot_be_gathered_leave_the_last_plan_and_a_warning(world):
    paths.UPGRADE.mkdir()
    world.tell(RELOAD)
    world.run(5)

    assert "the last plan stays" in world.status()["warnings"][0]
    assert "device-plugin" in [step["id"] for step in world.status()["steps"]]


def test_faults_that_cannot_be_cleared_stay_and_are_still_watched(world):
    world.log_xid(119)
    world.run(5)
    paths.STATE.mkdir()
    paths.CLEAR_FAULTS.touch()

    world.tell(RELOAD)
    world.run(5)

    assert (world.status()["error"]["code"], world.hidden_from_plugin) == (93, {1})
    assert any(warning.startswith("E108") for warning in world.status()["warnings"])


def test_a_ledger_that_cannot_be_read_hides_no_fault(world):
    paths.FAULTS.unlink()
    paths.FAULTS.mkdir()

    world.log_xid(79)
    world.run(5)

    assert (world.news.reason, world.hidden_from_plugin) == ("GpuLost", {1})


def test_a_pause_that_cannot_be_read_goes_on(world):
    store.save(paths.PAUSE, records.Pause())
    world.tell(RELOAD)
    world.run(5)
    paths.PAUSE.unlink()
    paths.PAUSE.mkdir()

    world.plugin_runs = False
    world.tell(RELOAD)
    world.run(30)

    assert (world.status()["state"], world.plugin_runs) == ("paused", False)


def test_what_the_operator_stops_during_a_pause_asks_for_no_cordon_and_no_reboot(world):
    store.save(paths.PAUSE, records.Pause())
    world.tell(RELOAD)

    world.fabric_is_dead = world.nvml_hangs = True
    world.run(120)

    assert (world.harms, world.news.status) == ([], "False")


def test_a_hang_that_ended_during_a_pause_costs_nothing_at_its_end(world):
    store.save(paths.PAUSE, records.Pause())
    world.tell(RELOAD)
    world.nvml_hangs = True
    world.run(60)

    world.nvml_hangs = False
    paths.PAUSE.unlink()
    world.tell(RELOAD)
    world.run(30)

    assert (world.harms, world.status()["state"]) == ([], "ready")


def test_a_hang_that_outlasts_a_pause_bars_pods(world):
    store.save(paths.PAUSE, records.Pause())
    world.tell(RELOAD)
    world.nvml_hangs = True
    world.run(60)

    paths.PAUSE.unlink()
    world.tell(RELOAD)
    world.run(30)

    assert sorted(world.harms) == ["cordon", "reboot", "withheld"]


def test_a_driver_that_has_never_worked_asks_for_no_reboot(world):
    world.boot()
    world.nvml_hangs = True

    world.run(120)

    assert (world.status()["error"]["name"], world.harms) == ("nvml-hung", [])
