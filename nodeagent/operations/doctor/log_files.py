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
_PACKED = (b"\xfd7zX", b"\x28\xb5\x2f\xfd", b"PK\x03\x04", b"BZh", b"LPKS")  # The last is a journal file.
_OF_KERNEL = re.compile(
    r"kernel(?! buffer failed)|NVRM|Xid|Linux version|\[ *[0-9]+\.[0-9]+\]|^\[[^]]{19,32}\] |^[0-9]+,[0-9]+,"
)


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Plain or gzipped, in UTF-8 or in the UTF-16 that Windows saves."""
    with open(path, "rb") as file:
        if file.peek(4).startswith(_PACKED):
            raise Failure(Cause.FILE_ACCESS_FAILED, f"{path} is neither text nor gzip; unpack it first")
        stream = io.BufferedReader(gzip.GzipFile(fileobj=file)) if file.peek(2)[:2] == b"\x1f\x8b" else file
        try:
            encoding = guess_json_utf(stream.peek(4)[:4]) or "utf-8"
            text, size = io.TextIOWrapper(stream, encoding, errors="replace"), 0
            while line := text.readline(65536):
                if (size := size + len(line)) > _LARGEST_LOG:
                    raise Failure(Cause.FILE_ACCESS_FAILED, f"{path} is over 1 GiB; cut it with grep NVRM")
                yield size, line.replace("\\x0a", " ").replace("#012", " ")
        except (EOFError, zlib.error) as error:
            raise Failure(Cause.FILE_ACCESS_FAILED, f"{path}: {error}") from None


def _ticket(log: Path) -> list[logs.Boot] | None:
    """None for text in which no line is the kernel's. It is read once, since it may be a pipe."""
    known = False

    def lines() -> Iterator[tuple[int, str]]:
        nonlocal known
        for record in _lines(log):
            known = known or bool(_OF_KERNEL.search(record[1]))
            yield record

    boots = logs.read(lines())
    return boots if known or boots[-1].complaints.first_causes() else None


def boots(root: Path, log: Path | None) -> list[logs.Boot] | None:
    if log:
        return _ticket(log)
    try:
        if root == files.ROOT:
            return logs.read(kernel_log.records())
        names = (files.inside(root, name) for name in (KERNEL_LOG, "var/log/dmesg", "var/log/messages"))
        return next((logs.read(_lines(path)) for path in names if path.is_file()), None)
    except OSError as error:
        terminal.say(f"warning: the kernel's log cannot be read, so Xids may be missed: {error.strerror}")
        return None
