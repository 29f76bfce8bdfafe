import threading
from dataclasses import dataclass, field

import pytest

from nodeagent.engine.graph import Engine
from nodeagent.engine.step import Drifted, Fine, Step, Waiting
from nodeagent.errors import Cause, Failure


@dataclass
class World:
    made: set = field(default_factory=set)
    applied: list = field(default_factory=list)
    errors: dict = field(default_factory=dict)  # What the next applies of a step raise.
    verdicts: dict = field(default_factory=dict)
    during_apply: object = lambda: None
    now: float = 1000.0


@dataclass(frozen=True, kw_only=True)
class Make(Step):
    summary: str = ""
    cause = Cause.UNIT_START_FAILED
    watches = ("poke",)

    def check(self, world):
        return world.verdicts.get(self.id) or (Fine("made") if self.id in world.made else Drifted("missing"))

    def apply(self, world):
        world.applied.append(self.id)
        world.during_apply()
        if errors := world.errors.get(self.id):
            raise errors.pop(0)
        world.made.add(self.id)


class Rig:
    def __init__(self):
        self.world = World()
        self.woken = threading.Event()
        self.engine = Engine(self.world, self.woken.set, lambda: self.world.now)
        self.engine.follow([Make(id="a"), Make(id="b", after=("a",)), Make(id="c")])

    def settle(self, later=0):
        self.world.now += later
        while True:
            self.engine.advance()
            for thread in threading.enumerate():
                if thread.name in ("a", "b", "c"):
                    thread.join()
            if not self.woken.is_set():
                return [entry.state for entry in self.engine.progress.values()]
            self.woken.clear()
            self.engine.collect()


@pytest.fixture
def rig():
    return Rig()


def broken(**options):
    return Failure(Cause.CDI_FAILED, "broken", **options)


def test_steps_are_applied_once_and_in_order(rig):
    assert rig.settle() == ["done"] * 3
    assert rig.settle(later=1000) == ["done"] * 3
    assert [name for name in rig.world.applied if name != "c"] == ["a", "b"]


def test_independent_steps_run_at_once(rig):
    rig.world.made.add("b")
    rig.world.during_apply = threading.Barrier(2, timeout=10).wait

    assert rig.settle() == ["done"] * 3


def test_a_failure_blocks_only_its_descendants_and_is_tried_again_after_a_growing_pause(rig):
    rig.world.errors["a"] = [broken(), broken()]

    assert rig.settle() == ["failed", "pending", "done"]
    assert rig.settle(later=4)[0] == rig.settle(later=7)[0] == "failed"
    assert rig.world.applied.count("a") == 2
    assert rig.settle(later=1) == ["done"] * 3


def test_a_transient_failure_is_retried_and_never_reported(rig):
    rig.world.errors["a"] = [broken(transient=True)]

    assert rig.settle() == ["done"] * 3


@pytest.mark.parametrize("severity", ["warning", "degraded"])
def test_a_lesser_failure_blocks_nothing(rig, severity):
    rig.world.errors["a"] = [broken(severity=severity)]

    assert rig.settle() == [severity, "done", "done"]


def test_the_steps_below_a_degraded_one_are_checked_again_when_it_passes(rig):
    rig.world.errors["a"] = [broken(severity="degraded")]
    rig.settle()
    rig.world.made.remove("b")

    rig.settle(later=4)

    assert rig.world.made == {"a", "b", "c"}


def test_new_evidence_or_a_new_start_ends_the_pause(rig):
    rig.world.errors["a"] = [broken(), broken()]
    rig.settle()
    for verdict in (None, Drifted("otherwise")):
        rig.world.verdicts["a"] = verdict
        rig.engine.doubt("poke")
        rig.settle()
    assert rig.world.applied.count("a") == 2
    del rig.world.verdicts["a"]

    rig.engine.start_over()

    assert rig.settle() == ["done"] * 3


def test_a_failure_that_began_before_a_new_start_is_not_its_answer(rig):
    rig.world.errors["a"] = [broken()]
    rig.engine.advance()
    rig.world.now += 1

    rig.engine.start_over()

    assert rig.settle() == ["done"] * 3


def test_an_apply_that_does_not_bring_the_outcome_fails_with_the_steps_own_cause(rig):
    rig.world.verdicts["c"] = Drifted("still missing")

    rig.settle()

    assert rig.engine.progress["c"].error.cause is Cause.UNIT_START_FAILED


def test_a_bug_in_a_step_is_error_1_and_spares_the_rest(rig):
    rig.world.errors["c"] = [KeyError("oops")]

    assert rig.settle() == ["done", "done", "failed"]
    assert rig.engine.progress["c"].error.cause.code == 1


def test_a_wait_fails_when_its_patience_ends_and_passes_when_the_thing_arrives(rig):
    rig.world.verdicts["a"] = Waiting("for it", patience=30, then=broken())

    assert [rig.settle(later)[0] for later in (0, 29, 1)] == ["waiting", "waiting", "failed"]
    rig.world.verdicts["a"] = Fine("there")
    assert rig.settle(later=2) == ["done"] * 3
    assert "a" not in rig.world.applied


def test_the_loss_of_what_was_there_degrades_at_once(rig):
    rig.settle()
    rig.world.verdicts["a"] = Waiting("for it", patience=30, then=broken(severity="degraded"))

    rig.engine.doubt("poke")

    assert rig.settle() == ["degraded", "done", "done"]


def test_a_step_below_one_that_no_longer_holds_is_not_shown_as_done(rig):
    rig.settle()
    rig.world.verdicts["a"] = Waiting("for it")

    rig.engine.doubt("poke")

    assert rig.settle() == ["waiting", "pending", "done"]


def test_a_new_plan_keeps_the_progress_of_equal_steps(rig):
    rig.settle()

    rig.engine.follow([Make(id="a"), Make(id="c", summary="changed")])

    assert [entry.state for entry in rig.engine.progress.values()] == ["done", "pending"]


def undo(rig, later=1):
    rig.world.made.discard("a")
    rig.engine.doubt("poke")
    return rig.settle(later)


def test_the_fifth_repair_is_a_fault_and_further_ones_keep_a_distance_until_all_is_quiet(rig):
    rig.settle()

    assert [undo(rig)[0] for _ in range(6)] == ["done"] * 4 + ["degraded", "failed"]

    assert rig.engine.progress["a"].error.cause is Cause.REPAIR_RECURS
    assert (rig.settle(later=31)[0], rig.engine.progress["a"].repaired) == ("degraded", 6)
    assert rig.settle(later=600) == ["done"] * 3


def test_repairs_that_are_far_apart_are_no_fault(rig):
    rig.settle()

    assert {undo(rig, later=200)[0] for _ in range(10)} == {"done"}


def test_a_paused_engine_checks_and_does_not_apply(rig):
    rig.settle()
    rig.engine.paused = True

    assert (undo(rig), rig.world.applied.count("a")) == (["waiting", "pending", "done"], 1)
