"""What the self-test's answers mean, and which of an earlier test's verdicts they replace."""

from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from nodeagent.config.schema import Expect
from nodeagent.model.fitness import CheckName, Outcome, Result

Level = Literal["quick", "full"]
# `quick` and `full` are the two sizes of the kernels' test.
Task = Literal["quick", "full", "host-copy", "peer-copy"]

_NAME_OF: dict[Task, CheckName] = {
    "quick": "compute",
    "full": "compute",
    "host-copy": "pcie",
    "peer-copy": "nvlink",
}
# CUDA_ERROR_ECC_UNCORRECTABLE and CUDA_ERROR_NVLINK_UNCORRECTABLE. Software can cause every other error.
_NAMES_HARDWARE: dict[int | None, CheckName] = {214: "memory", 220: "nvlink"}
_WORST_FIRST: tuple[Outcome, ...] = ("ERROR", "WARNING", "SKIPPED", "OK")
_MIB = 1 << 20


class Job(Struct, frozen=True):
    task: Task
    pci: str
    devices: tuple[str, ...]  # The UUID of the GPU or slice to test, and then those of its peers.


class Answer(Struct, frozen=True, forbid_unknown_fields=True):
    """What the child says of one job."""

    job: int = -1
    skipped: str | None = None
    trouble: str | None = None  # Why the job did not get to its end.
    code: int | None = None  # CUDA's error, if that was the trouble.
    covered_bytes: int = 0
    wrong_words: int = 0
    gb_per_second: float | None = None
    generation: int | None = None
    width: int | None = None


class Verdict(Struct, frozen=True):
    """The result of one task on one GPU."""

    task: Task
    result: Result

    @property
    def subject(self) -> tuple[CheckName, str | None]:
        """What was tested. Both sizes of the kernels' test have the same subject."""
        return _NAME_OF[self.task], self.result.pci

    def covers(self, other: "Verdict") -> bool:
        """Whether this task looks at all that the other one does."""
        return self.task == other.task or (self.task, other.task) == ("full", "quick")


def skipped(task: Task, pci: str, why: str) -> Verdict:
    return Verdict(task, Result(_NAME_OF[task], "SKIPPED", pci, f"not tested, because {why}"))


def _of_kernels(job: Job, answer: Answer) -> Result:
    covered = f"{answer.covered_bytes // _MIB} MiB"
    if answer.wrong_words:
        why = f"the {job.task} self-test read wrong words ({answer.wrong_words}) in {covered}"
        return Result("compute", "ERROR", job.pci, why)
    return Result("compute", "OK", job.pci, f"the {job.task} self-test computed {covered} correctly")


def _against(figure: float | None, least: int | None, words: str) -> tuple[bool, str]:
    """Whether a figure is too low, and the figure in words. Without a figure or a floor, none is too low."""
    if figure is None:
        return False, ""
    is_low = figure < (least or 0)
    return is_low, words.format(figure) + (f" (expected {least})" if is_low else "")


def _of_host_copy(job: Job, answer: Answer, expect: Expect, has_neighbours: bool) -> Result:
    is_slow, speed = _against(answer.gb_per_second, expect.host_copy_gigabytes, "{:.1f} GB/s from the host")
    is_old, generation = _against(answer.generation, expect.pcie_generation, "generation {}")
    is_narrow, width = _against(answer.width, expect.pcie_width, "{} lanes")
    words = "under load: " + ", ".join(filter(None, (speed, generation, width)))
    if is_slow and has_neighbours and not (is_old or is_narrow):
        return Result("pcie", "SKIPPED", job.pci, f"{words}; a job on another GPU may share the link")
    return Result("pcie", "ERROR" if is_slow or is_old or is_narrow else "OK", job.pci, words)


def _of_peer_copy(job: Job, answer: Answer, expect: Expect) -> Result:
    if answer.gb_per_second is None:
        return Result("nvlink", "SKIPPED", job.pci, "not tested, because it has no access to an idle peer")
    is_slow, speed = _against(answer.gb_per_second, expect.peer_copy_gigabytes, "{:.1f} GB/s to a peer")
    return Result("nvlink", "ERROR" if is_slow else "OK", job.pci, speed)


def judge(job: Job, answer: Answer, expect: Expect, has_neighbours: bool = False) -> Verdict:
    """The verdict on one job. `has_neighbours` says that other GPUs of the node are at work."""
    if answer.skipped:
        return skipped(job.task, job.pci, answer.skipped)
    # An error in a copy between two GPUs does not say which of them is at fault.
    if answer.code in _NAMES_HARDWARE and job.task != "peer-copy":
        why = f"in the {job.task} self-test, {answer.trouble}"
        result = Result(_NAMES_HARDWARE[answer.code], "ERROR", job.pci, why)
    elif answer.trouble:
        why = f"the {job.task} self-test could not tell: {answer.trouble}"
        result = Result(_NAME_OF[job.task], "WARNING", job.pci, why)
    elif job.task == "host-copy":
        result = _of_host_copy(job, answer, expect, has_neighbours)
    elif job.task == "peer-copy":
        result = _of_peer_copy(job, answer, expect)
    else:
        result = _of_kernels(job, answer)
    return Verdict(job.task, result)


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """The verdict on a GPU, from those on its slices."""
    return min(verdicts, key=lambda verdict: _WORST_FIRST.index(verdict.result.status))


def with_doubt(fresh: Sequence[Verdict], earlier: Sequence[Verdict]) -> list[Verdict]:
    """Lower one task's errors to warnings if several GPUs have failed alike, and none has passed.

    For a GPU that was not tested now, an earlier pass counts.
    """
    errors = [each for each in fresh if each.result.status == "ERROR"]
    if len(errors) < 2 or len({each.result.name for each in errors}) > 1:
        return list(fresh)
    tested = {each.result.pci for each in fresh if each.result.status != "SKIPPED"}
    others = [each for each in earlier if each.result.pci not in tested and each.covers(errors[0])]
    if any(each.result.status == "OK" for each in (*fresh, *others)):
        return list(fresh)

    def doubted(verdict: Verdict) -> Verdict:
        why = f"{verdict.result.message}; every tested GPU failed alike, so the test itself is in doubt"
        return replace(verdict, result=replace(verdict.result, status="WARNING", message=why))

    return [doubted(each) if each in errors else each for each in fresh]


def _replaces(new: Verdict, old: Verdict) -> bool:
    if new.result.status == "SKIPPED":
        return old.result.status == "SKIPPED"
    if old.result.status != "ERROR":
        return True
    # An error of another check ends nothing: that check may only report, where this one withholds.
    is_same_error = new.result.status == "ERROR" and new.result.name == old.result.name
    return (new.result.status == "OK" or is_same_error) and new.covers(old)


def merged(earlier: Sequence[Verdict], fresh: Sequence[Verdict]) -> tuple[Verdict, ...]:
    """The verdicts that stand after a test. An error ends only with a pass of a test that is as thorough."""
    standing: dict[object, list[Verdict]] = {}
    for old in earlier:
        standing.setdefault(old.subject, []).append(old)
    for new in fresh:
        kept = [old for old in standing.get(new.subject, []) if not _replaces(new, old)]
        if new.result.status == "ERROR" or not kept:
            kept.append(new)
        standing[new.subject] = kept
    return tuple(verdict for verdicts in standing.values() for verdict in verdicts)
