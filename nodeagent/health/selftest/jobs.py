"""Runs the self-test's jobs in a child, and kills that when its time is up or it must give way."""

import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import msgspec

from nodeagent.health.selftest.rules import Answer, Job
from nodeagent.nvidia import self_test_turn
from nodeagent.system import programs

_LOOK_SECONDS = 0.25  # Between two questions whether to stop. A container takes longer to start.
_EXIT_SECONDS = 5  # The time that the processes have to give the GPUs back.
_ENVIRONMENT = {
    "PATH": programs.PATH,
    "CUDA_CACHE_DISABLE": "1",  # Otherwise the compiled kernels are left in root's home.
    # With an MPS daemon in reach, CUDA would ask it for a server of root's, and so end the users' server.
    "CUDA_MPS_PIPE_DIRECTORY": os.devnull,
}


def _read(pipe: int, printed: bytearray, seconds: float) -> bool:
    """Add to `printed` for up to `seconds`. Returns whether every process has closed the pipe."""
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0 and select.select([pipe], [], [], left)[0]:
        if not (data := os.read(pipe, 1 << 16)):
            return True
        printed += data
    return False


@contextmanager
def _child(jobs: Sequence[Job], printed: bytearray) -> Iterator[int]:
    """Start the child and give its output. Afterwards its processes are gone, or stuck in the driver."""
    child = subprocess.Popen(
        [sys.executable, "-I", "-m", self_test_turn.CHILD, msgspec.json.encode(jobs).decode()],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=_ENVIRONMENT,
        process_group=0,
    )
    assert child.stdout
    try:
        yield child.stdout.fileno()
    finally:
        with child:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            _read(child.stdout.fileno(), printed, _EXIT_SECONDS)


def _answers(printed: bytes) -> dict[int, Answer]:
    """Each job's first answer. The libraries may print lines of their own."""
    found: dict[int, Answer] = {}
    for line in printed.splitlines():
        with suppress(msgspec.DecodeError, UnicodeError):
            answer = msgspec.json.decode(line, type=Answer)
            found.setdefault(answer.job, answer)
    return found


def run(jobs: Sequence[Job], seconds: float, must_stop: Callable[[], bool]) -> list[Answer | None]:
    """Run the jobs side by side. A job has None if `must_stop` ended it before it could answer."""
    printed = bytearray()
    deadline = time.monotonic() + seconds
    silence: Answer | None = Answer(trouble="the test ended with no answer")
    with _child(jobs, printed) as pipe:
        while not _read(pipe, printed, _LOOK_SECONDS):
            if must_stop():
                silence = None
                break
            if time.monotonic() >= deadline:
                silence = Answer(trouble=f"the test gave no answer in {seconds:g} s and was killed")
                break
    found = _answers(bytes(printed))
    return [found.get(number, silence) for number in range(len(jobs))]
