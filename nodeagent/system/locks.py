"""File locks that anybody can inspect, and that only root can hold.

Whoever can read a file can put a read lock on it, and so keep a write lock off. A lock that others inspect is
therefore a new file each time, which is locked before it becomes readable. Any other lock is never readable.
"""

import errno
import fcntl
import os
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_FLOCK = "hhqqi4x"  # struct flock: type, whence, start, length and pid.
_WHOLE_FILE = struct.pack(_FLOCK, fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
_PRIVATE = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
_GUARD_SECONDS = 10


def _try_private(path: Path) -> int | None:
    descriptor = os.open(path, _PRIVATE, 0o600)
    try:
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _WHOLE_FILE)
        if os.fstat(descriptor).st_nlink:  # `reset` may have removed the file since it was opened.
            return descriptor
    except (BlockingIOError, PermissionError):
        pass
    except OSError:
        os.close(descriptor)
        raise
    os.close(descriptor)
    return None


@contextmanager
def exclusive(path: Path, seconds: float, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Keeps other threads and processes out. Raises TimeoutError if one of them stays for `seconds`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + seconds
    descriptor = _try_private(path)
    if descriptor is None:
        on_wait()
    pause = 0.002
    while descriptor is None:
        if time.monotonic() >= deadline:
            raise TimeoutError(errno.ETIMEDOUT, f"Locked for more than {seconds:g} s", str(path))
        time.sleep(pause)
        pause = min(pause * 2, 0.1)
        descriptor = _try_private(path)
    try:
        yield
    finally:
        os.close(descriptor)


def take(path: Path) -> int | None:
    """Take a lock that others can inspect with `holder`.

    Returns the descriptor that holds the lock until it is closed, or None if another process has it.
    """
    with exclusive(path.with_name(f".{path.name}.guard"), _GUARD_SECONDS):
        with suppress(FileNotFoundError):
            if _writer(path) is not None:
                return None
        fresh = path.with_name(f".{path.name}.new")
        fresh.unlink(missing_ok=True)
        descriptor = os.open(fresh, _PRIVATE | os.O_EXCL, 0o600)
        try:
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _WHOLE_FILE)
            os.fchmod(descriptor, 0o644)
            fresh.replace(path)
        except OSError:
            os.close(descriptor)
            raise
        return descriptor


def _writer(path: Path | str) -> int | None:
    with open(path, "rb") as file:
        query = struct.pack(_FLOCK, fcntl.F_RDLCK, os.SEEK_SET, 0, 0, 0)
        kind, _, _, _, pid = struct.unpack(_FLOCK, fcntl.fcntl(file, fcntl.F_OFD_GETLK, query))
    return None if kind == fcntl.F_UNLCK else int(pid)


def holder(path: Path | str) -> int | None:
    """The pid that holds a write lock on the file (-1 where the kernel does not say), or None."""
    try:
        return _writer(path)
    except OSError:
        return None
