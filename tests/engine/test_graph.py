import threading
from contextlib import contextmanager
from dataclasses import dataclass, field

import pytest

from nodeagent.engine.graph import Engine
from nodeagent.engine.step import Drifted, Fine, Step, Waiting
from nodeagent.model.errors import Cause, Failure


@dataclass
class World:
    made: set = field(default_factory=set)
    applied: list = field(default_factory=list)
    errors: dict = field(default_factory=dict)  # What the next applies of a step raise.
    verdicts: dict = field(default_factory=dict)
    during_apply: object = lambda: None
    now: float = 1000.0
    stall: object = lambda step, phase: None


@dataclass(frozen=True, kw_only=True)
class Make(Step):
    summary: str = ""
    cause = Cause.UNIT_START_FAILED
    watches = ("poke",)

    def __post_init__(self):
        object.__setattr__(self, "summary", self.summary or self.id)

    def check(self, world):
        world.stall(self.id, "check")
        if isinstance(world.verdicts.get(self.id), Failure):
            raise world.verdicts[self.id]
        return world.verdicts.get(self.id) or (Fine("made") if self.id in world.made else Drifted("missing"))

    def apply(self, world):
        world.applied.append(self.id)
        world.stall(self.id, "apply")
        world.during_apply()
        if errors := world.errors.get(self.id):
            raise errors.pop(0)
        world.made.add(self.id)


class Urgent(Make):
    urgent = True


class Early(Make):
    checks_early = True


class Rig:
    def __init__(self):
        self.threads, self.stalled_step = [], None
        self.world = World()
        self.woken = threading.Event()
        self.engine = Engine(self.world, self.woken.set, lambda: self.world.now, self.spawn)
        self.engine.follow([Make(id="a"), Make(id="b", after=("a",)), Make(id="c")])

    def spawn(self, name, work):
        self.threads.append(threading.Thread(target=work, name=name, daemon=True))
        self.threads[-1].start()

    @contextmanager
    def stalled(self, step, phase):
        """Starts a visit to the step, and keeps it in its check or its apply."""
        reached, released = threading.Event(), threading.Event()

        def stall(*where):
            if where == (step, phase):
                reached.set()
                released.wait()

        self.world.stall, self.stalled_step = stall, step
        if phase == "apply":
            self.world.made.discard(step)
        self.engine.mark_due("poke")
        self.settle()
        assert reached.wait(10)
        yield
        self.stalled_step = None
        released.set()

    def settle(self, later=0):
        self.world.now += later
        while True:
            self.engine.advance()
            for thread in self.threads:
                if thread.name != self.stalled_step:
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
        rig.engine.mark_due("poke")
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

    rig.engine.mark_due("poke")

    assert rig.settle() == ["degraded", "done", "done"]


def test_a_step_below_one_that_no_longer_holds_is_not_shown_as_done(rig):
    rig.settle()
    rig.world.verdicts["a"] = Waiting("for it")

    rig.engine.mark_due("poke")

    assert rig.settle() == ["waiting", "pending", "done"]


def test_a_new_plan_keeps_the_progress_of_equal_steps(rig):
    rig.settle()

    rig.engine.follow([Make(id="a"), Make(id="c", summary="changed")])

    verdicts = [(entry.state, entry.due == 0) for entry in rig.engine.progress.values()]
    assert verdicts == [("done", False), ("done", True)]  # The changed one stays good, and is checked now.


def undo(rig, later=1):
    rig.world.made.discard("a")
    rig.engine.mark_due("poke")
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


def test_failed_checks_do_not_put_the_repair_off(rig):
    rig.settle()
    rig.world.verdicts["a"] = broken()
    rig.engine.mark_due("poke")
    assert {rig.settle(later=10)[0] for _ in range(9)} == {"failed"}
    del rig.world.verdicts["a"]

    rig.world.made.discard("a")

    assert rig.settle(later=10) == ["done"] * 3


def test_no_step_applies_while_one_of_an_earlier_plan_still_does(rig):
    rig.settle()
    with rig.stalled("c", "apply"):
        rig.engine.follow([Make(id="b"), Make(id="new"), Urgent(id="urgent")])

        assert rig.settle(later=1) == ["done", "waiting", "done"]
        assert "new" not in rig.world.applied

    assert rig.settle(later=1) == ["done"] * 3


def test_a_retry_and_a_dropped_step_are_shown_as_applying(rig):
    rig.world.errors["c"] = [broken()]
    rig.settle()
    rig.world.now += 4
    with rig.stalled("c", "apply"):
        assert (rig.engine.progress["c"].state, rig.engine.applying()) == ("failed", ["c"])
        rig.engine.follow([])
        assert rig.engine.applying() == ["c"]

    assert (rig.settle(), rig.engine.applying()) == ([], [])


def test_a_check_that_hangs_voids_its_verdict_until_it_ends(rig):
    rig.settle()
    with rig.stalled("c", "check"):
        assert rig.engine.advance() == rig.world.now + Make.check_seconds
        assert [rig.settle(later)[2] for later in (89, 1, 86400)] == ["done", "degraded", "degraded"]
        rig.engine.start_over()
        rig.settle()
        assert rig.engine.progress["c"].error.cause is Cause.CHECK_OVERDUE

    assert rig.settle() == ["done"] * 3


def test_an_optional_step_that_flaps_only_warns(rig):
    rig.engine.follow([Make(id="a", milestone="none")])
    rig.settle()

    assert [undo(rig) for _ in range(6)] == [["done"]] * 4 + [["warning"]] * 2


def test_what_follows_from_the_work_of_a_step_above_is_no_repair(rig):
    rig.settle()
    rig.world.during_apply = lambda: rig.world.made.discard("b")

    assert undo(rig) == ["done"] * 3

    assert rig.world.applied.count("b") == 2
    assert [entry.repaired for entry in rig.engine.progress.values()] == [1, 0, 0]


def test_a_drift_in_the_ordinary_course_is_no_repair(rig):
    rig.settle()
    rig.world.verdicts["c"] = Drifted("restarted", repair=False)
    rig.world.during_apply = rig.world.verdicts.clear

    rig.engine.mark_due("poke")

    assert (rig.settle(), rig.engine.progress["c"].repaired) == (["done"] * 3, 0)


def test_a_change_that_has_waited_is_shown_as_running_once_it_goes_ahead(rig):
    busy = Failure(Cause.GPUS_BUSY, "a pod uses the GPUs", severity="pending")
    rig.world.verdicts["a"] = Waiting(busy.message, patience=0, then=busy)
    assert rig.settle() == ["warning", "done", "done"]
    del rig.world.verdicts["a"]

    with rig.stalled("a", "apply"):
        assert rig.settle() == ["running", "pending", "done"]


@pytest.mark.parametrize(
    ("verdict", "state"),
    [
        (Fine("made"), "done"),
        (Drifted("missing"), "pending"),
        (Waiting("waiting for kubelet"), "pending"),
        (broken(), "pending"),
        (broken(severity="warning"), "done"),
        (Waiting("a change waits", then=broken(severity="pending")), "done"),
    ],
)
def test_a_slow_check_above_does_not_keep_a_doubted_verdict_good(rig, verdict, state):
    rig.engine.follow([Make(id="a"), Early(id="b", after=("a",))])
    rig.settle()
    rig.world.applied.clear()
    rig.world.verdicts["b"] = verdict

    with rig.stalled("a", "check"):
        assert rig.settle(later=1) == ["done", state]
        assert rig.world.applied == []

    del rig.world.verdicts["b"]
    assert rig.settle() == ["done", "done"]


def test_a_restart_that_was_not_seen_voids_the_verdicts_below(rig):
    rig.world.verdicts["a"] = Fine("it runs", instance=1)
    rig.settle()
    rig.world.verdicts["a"] = Fine("it runs", instance=2)

    with rig.stalled("b", "check"):
        assert rig.settle() == ["done", "pending", "done"]
