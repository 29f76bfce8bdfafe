"""Reads that tolerate absence, and writes that survive a power cut."""

import errno
import os
import shutil
from contextlib import suppress
from itertools import islice
from pathlib import Path

ROOT = Path("/")


def read(path: Path | str) -> str | None:
    """None where the file is missing or cannot be read."""
    try:
        # In pieces, because /proc/sys refuses a large read. The limit is for a link to /dev/zero.
        with open(path, "rb", 0) as file:
            return b"".join(islice(iter(lambda: file.read(32768), b""), 2048)).decode(errors="replace")
    except OSError:
        return None


def tail(path: Path, size: int) -> str | None:
    """The end of a log, or the whole of a small file."""
    try:
        if not path.is_file():
            return None
        if (length := path.stat().st_size) <= size:
            return read(path)
        with open(path, "rb") as file:
            file.seek(length - size)
            return file.read(size).decode(errors="replace").partition("\n")[2]
    except OSError:
        return None


def remove(path: Path | str) -> None:
    """A file, a link or a whole directory, if it is there."""
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    else:
        Path(path).unlink(missing_ok=True)


def remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()


def write(path: Path, content: str | bytes, mode: int = 0o644) -> bool:
    """Replaces the file atomically, unless it is right already. Returns whether it wrote."""
    data = content.encode() if isinstance(content, str) else content
    path = Path(os.path.realpath(path))  # A link to a managed file stays a link.
    if path.exists() and not path.is_file():
        raise OSError(errno.EINVAL, "Not a regular file", str(path))  # Such as a link to /dev/null.
    if path.is_file() and path.stat().st_mode & 0o777 == mode and path.read_bytes() == data:
        return False
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.new")
    try:
        with open(temporary, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            os.fchmod(file.fileno(), mode)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except OSError as error:
        temporary.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from error
    directory = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(directory)
    finally:
        os.close(directory)
    return True


def inside(root: Path, path: str) -> Path:
    """Where a process with that root finds `path`: an absolute link stays under `root`."""
    if root == ROOT:
        return root / path
    done: list[str] = []
    left = path.split("/")[::-1]
    links = 0
    while left:
        part = left.pop()
        if part == "..":
            done = done[:-1]
        elif part not in ("", "."):
            here = root.joinpath(*done, part)
            if not os.path.islink(here):
                done.append(part)
            elif (links := links + 1) > 40:
                return root / "\u2205 link loop"
            else:
                target = os.readlink(here)
                done = [] if target.startswith("/") else done
                left += target.split("/")[::-1]
    return root.joinpath(*done)


def listing(directory: Path | str) -> list[str] | None:
    try:
        return sorted(os.listdir(directory))
    except OSError:
        return None
