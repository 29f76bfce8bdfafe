"""Reads a kernel log for `doctor`: this machine's, a bundle's, or one that somebody has saved."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from requests.utils import guess_json_utf

from nodeagent.model import terminal
from nodeagent.model.errors import Cause, Failure
from nodeagent.nvidia.kernel import logs
from nodeagent.operations.bundle.collectors import KERNEL_LOG
from nodeagent.system import files, kernel_log

_LARGEST_LOG = 1 << 30
_LONGEST_LINE = 65536
_GZIP_MAGIC = b"\x1f\x8b"
# How the formats that cannot be read begin: xz, zstd, zip, bzip2 and a journal file.
_PACKED = (b"\xfd7zX", b"\x28\xb5\x2f\xfd", b"PK\x03\x04", b"BZh", b"LPKS")
_LOGS_UNDER_ROOT = (KERNEL_LOG, "var/log/dmesg", "var/log/messages")
_OF_KERNEL = re.compile(
    r"kernel(?! buffer failed)|NVRM|Xid|Linux version|\[ *[0-9]+\.[0-9]+\]|^\[[^]]{19,32}\] |^[0-9]+,[0-9]+,"
)


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line of a log, after the position at which it ends.

    The file may be plain or gzipped, in UTF-8 or in the UTF-16 that Windows saves.
    """
    with open(path, "rb") as file:
        if file.peek(4).startswith(_PACKED):
            raise Failure(Cause.FILE_ACCESS_FAILED, f"{path} is neither text nor gzip; unpack it first")
        is_gzipped = file.peek(2).startswith(_GZIP_MAGIC)
        stream = io.BufferedReader(gzip.GzipFile(fileobj=file)) if is_gzipped else file
        try:
            encoding = guess_json_utf(stream.peek(4)[:4]) or "utf-8"  # type: ignore[no-untyped-call]
            text = io.TextIOWrapper(stream, encoding, errors="replace")
            size = 0
            while line := text.readline(_LONGEST_LINE):
                size += len(line)
                if size > _LARGEST_LOG:
                    raise Failure(Cause.FILE_ACCESS_FAILED, f"{path} is over 1 GiB; cut it with grep NVRM")
                yield size, line.replace("\\x0a", " ").replace("#012", " ")
        except (EOFError, zlib.error) as error:
            raise Failure(Cause.FILE_ACCESS_FAILED, f"{path}: {error}") from None


def _read_saved_log(log: Path) -> list[logs.Boot] | None:
    """The boots in a log that somebody has saved, or None if no line of it is the kernel's.

    The file is read only once, since it may be a pipe.
    """
    has_kernel_line = False

    def lines() -> Iterator[tuple[int, str]]:
        nonlocal has_kernel_line
        for position, line in _lines(log):
            if not has_kernel_line and _OF_KERNEL.search(line):
                has_kernel_line = True
            yield position, line

    boots = logs.read(lines())
    return boots if has_kernel_line or boots[-1].complaints.first_causes() else None


def boots(root: Path, log: Path | None) -> list[logs.Boot] | None:
    """The boots in the file `log`, or else in the kernel log under `root`. None if there is no log."""
    if log:
        return _read_saved_log(log)
    try:
        if root == files.ROOT:
            return logs.read(kernel_log.records())
        for name in _LOGS_UNDER_ROOT:
            path = files.inside(root, name)
            if path.is_file():
                return logs.read(_lines(path))
        return None
    except OSError as error:
        terminal.say(f"warning: the kernel's log cannot be read, so Xids may be missed: {error.strerror}")
        return None
