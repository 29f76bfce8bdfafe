"""The children that stay up with an NVML session open.

An open session blocks a GPU reset, a change of its slices and an unload of the driver, so each of those
closes the sessions first.
"""

import io
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from nodeagent.system import programs

_lock = threading.Condition()
_open: list["Session"] = []
_changes = 0  # How many changes of the GPUs are under way.


class Session:
    """One child. It ends when its standard input does, and so with the agent, however that ends."""

    def __init__(self, arguments: list[str], hear: Callable[[str], None]) -> None:
        self._child = subprocess.Popen(
            [sys.executable, "-I", "-m", "nodeagent.nvidia.nvml.watch_child", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={"PATH": programs.PATH},
            bufsize=0,
        )
        self.is_open = True
        self.answer: str | None = None
        self.replied = threading.Event()  # The last question has its answer, or will never get one.
        try:
            threading.Thread(target=self._read, args=(hear,), name="nvml-session", daemon=True).start()
        except RuntimeError:
            self.close()
            raise

    def _read(self, hear: Callable[[str], None]) -> None:
        assert isinstance(self._child.stdout, io.FileIO)
        with self._child:
            try:
                for line in io.BufferedReader(self._child.stdout):
                    self.answer = line.decode(errors="replace")
                    hear(self.answer)
                    self.replied.set()
            finally:
                self.is_open = False
                self.replied.set()

    def ask(self) -> None:
        """Returns at once. `replied` is set when `answer` is there."""
        assert self._child.stdin
        self.answer = None
        self.replied.clear()
        with suppress(OSError, ValueError):  # The child has ended.
            self._child.stdin.write(b"\n")
        if not self.is_open:
            self.replied.set()

    def close(self) -> None:
        self.is_open = False
        self._child.kill()
        self.replied.set()
        with suppress(subprocess.TimeoutExpired):  # One that is stuck in the driver ends when that lets go.
            self._child.wait(2)


def start(arguments: list[str], hear: Callable[[str], None], may_open: Callable[[], bool]) -> Session | None:
    """Open a session. Returns None while the GPUs are being changed, or if `may_open` says no.

    `may_open` is asked under the lock of `close_all`. So whoever makes it false, and then closes the
    sessions, leaves none open.
    """
    with _lock:
        if _changes or not may_open():
            return None
        session = Session(arguments, hear)
        _open[:] = [*(each for each in _open if each.is_open), session]
        return session


def start_after_changes(arguments: list[str], hear: Callable[[str], None]) -> Session | None:
    """Open a session as soon as no change of the GPUs is under way."""
    with _lock:
        _lock.wait_for(lambda: not _changes)
        return start(arguments, hear, lambda: True)


def close_all() -> None:
    with _lock:
        while _open:
            _open.pop().close()


def are_kept_closed() -> bool:
    """Whether a change of the GPUs is under way, during which no session opens."""
    return _changes > 0


@contextmanager
def kept_closed() -> Iterator[None]:
    """Keep every session closed during a GPU reset or a change of slices.

    What NVML says meanwhile counts as no trouble.
    """
    global _changes
    with _lock:
        _changes += 1
    try:
        close_all()
        yield
    finally:
        with _lock:
            _changes -= 1
            _lock.notify_all()
