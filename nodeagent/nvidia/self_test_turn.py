"""Lets one self-test run at a time, and makes it give way to a change of the driver or of the GPUs."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nodeagent.model import paths
from nodeagent.system import locks, processes

CHILD = "nodeagent.health.selftest.child"
_TEST_LOCK = paths.LOCK.with_name("self-test.lock")
_CHANGE_LOCK = paths.LOCK.with_name("no-self-test.lock")
_GIVE_WAY_SECONDS = 15


def is_taken() -> bool:
    return locks.holder(_TEST_LOCK) is not None


def is_kept_off() -> bool:
    """Whether a change is under way. A test that is running asks this several times a second."""
    return locks.holder(_CHANGE_LOCK) is not None


def is_test(pid: int) -> bool:
    """Whether a process on a GPU is the self-test's, and so no reason to put a change off."""
    return processes.words(pid)[1:4] == ["-I", "-m", CHILD] and processes.pod_of(pid) is None


def _release(path: Path, descriptor: int) -> None:
    with suppress(OSError):
        path.unlink()  # While it is still locked, so that it cannot be the next holder's file.
    os.close(descriptor)


@contextmanager
def taken() -> Iterator[bool]:
    """Hold the turn for one test. Gives False if another test has it."""
    descriptor = locks.take(_TEST_LOCK)
    try:
        yield descriptor is not None
    finally:
        if descriptor is not None:
            _release(_TEST_LOCK, descriptor)


@contextmanager
def kept_off() -> Iterator[None]:
    """End the self-test that is running, and let none begin."""
    descriptor = None
    with suppress(OSError):  # A full disk must not stop the change.
        descriptor = locks.take(_CHANGE_LOCK)
    try:
        deadline = time.monotonic() + _GIVE_WAY_SECONDS
        while is_taken() and time.monotonic() < deadline:
            time.sleep(0.05)
        yield
    finally:
        if descriptor is not None:
            _release(_CHANGE_LOCK, descriptor)
