"""Tells which files have changed. inotify only wakes it, because that misses sysfs and new mounts."""

import ctypes
import os
import select
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

# IN_ATTRIB, IN_CLOSE_WRITE, IN_MOVED_FROM, IN_MOVED_TO, IN_CREATE, IN_DELETE and IN_DELETE_SELF.
_CHANGES = 0x4 | 0x8 | 0x40 | 0x80 | 0x100 | 0x200 | 0x400
_TIMER_SECONDS = 30
# A busy directory gets a burst of checks, and then one for each pause.
_BURST = 20
_PAUSE_SECONDS = 0.4


def _identity(path: str) -> object:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_ino, found.st_ctime_ns


def _places(path: str) -> Iterator[str]:
    """The file itself, and the nearest directory in which its arrival or its end would show."""
    yield path
    directory = os.path.dirname(path)
    while not os.path.isdir(directory):
        directory = os.path.dirname(directory)
    yield directory


class FileWatch:
    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self._inotify: int = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._nudges, self._nudge = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._names: dict[str, str] = {}

    def watch(self, names: dict[str, str]) -> None:
        """Takes each absolute path with the name under which its changes are told."""
        if names != self._names:
            self._names = names
            with suppress(BlockingIOError):
                os.write(self._nudge, b"\0")

    def follow(self, tell: Callable[..., None]) -> None:
        """Call `tell` with the names of the files that have changed, for ever."""
        known: dict[str, object] = {}
        rested_at = 0.0
        while True:
            names = self._names
            places = {place for path in names for place in _places(path)}
            armed = [self._arm(place) for place in places]
            now = {path: _identity(path) for path in names}
            # Whatever happened to a file before it was watched is unknown.
            if changed := {names[path] for path, _ in now.items() - known.items()}:
                tell(*changed)
            known = now
            # A host can run out of inotify's instances or watches, and is then polled.
            sources = [each for each in (self._inotify, self._nudges) if each >= 0]
            timeout = _TIMER_SECONDS if all(armed) else _PAUSE_SECONDS
            ready, _, _ = select.select(sources, [], [], timeout)
            # Each check costs one pause, and quiet time saves up for at most `_BURST` of them.
            rested_at = max(rested_at, time.monotonic() - _BURST * _PAUSE_SECONDS) + _PAUSE_SECONDS
            time.sleep(max(rested_at - time.monotonic(), 0.01))
            for source in ready:
                os.read(source, 1 << 16)

    def _arm(self, path: str) -> bool:
        added = self._libc.inotify_add_watch(self._inotify, os.fsencode(path), _CHANGES)
        return added >= 0 or not os.path.exists(path)
