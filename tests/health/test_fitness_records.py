"""What the fitness checks and the self-test remember across reboots."""

import pytest

from nodeagent.health.fitness import baseline, self_test_record
from nodeagent.health.fitness.history import History
from nodeagent.health.selftest.rules import Verdict
from nodeagent.model import paths
from nodeagent.model.fitness import Result
from nodeagent.system import kernel
from tests.gpus import h200s

WHOLE = h200s([])
GPU = WHOLE.gpus[0].address


@pytest.fixture
def reboot(tmp_path, monkeypatch):
    for name in ("BASELINE", "SELF_TEST", "SELF_TEST_FAILURES"):
        monkeypatch.setattr(paths, name, tmp_path / name)
    monkeypatch.setattr(kernel, "has_loaded", lambda _: True)
    monkeypatch.setattr(kernel, "load_id", lambda _: "first")
    return lambda: monkeypatch.setattr(kernel, "load_id", lambda _: "second")


def fail(task):
    verdicts = [Verdict(task, Result("compute", "ERROR", GPU, "wrong"))]
    self_test_record.save(verdicts, verdicts, WHOLE)


@pytest.mark.parametrize(("size", "links"), [("NC48", 12), (None, 12), ("NC24", None)])
def test_the_baseline_is_that_of_one_vm_size(reboot, size, links):
    baseline.keep(History(size="NC48").with_gpus({GPU: {"nvlinksUp": 12}}, 0))

    tracks = baseline.new_history("second", size).gpus.get(GPU)

    assert (tracks and tracks["nvlinksUp"].best) == links


def test_a_failure_stays_with_its_gpu_and_not_with_its_address(reboot):
    fail("quick")

    reboot()

    assert [each.status for each in self_test_record.load(WHOLE)] == ["ERROR"]
    assert self_test_record.load(h200s([], uuid="GPU-new")) == ()


def test_a_test_that_is_cut_short_leaves_a_gpu_with_an_old_failure_due(reboot):
    fail("quick")
    reboot()

    self_test_record.save(self_test_record.with_earlier_failures(WHOLE), [], WHOLE)

    assert self_test_record.verdicts() == ()
    assert len(self_test_record.load(WHOLE)) == 1


def test_a_slow_peer_copy_does_not_count_while_the_gpu_is_sliced(reboot):
    fail("peer-copy")

    assert self_test_record.load(h200s(["7g.141gb"])) == ()
    assert len(self_test_record.load(WHOLE)) == 1
