"""What /proc says about other processes."""

import os
from contextlib import suppress

from nodeagent.host import files


def unit_of(pid: int) -> str | None:
    parts = (files.read(f"/proc/{pid}/cgroup") or "").replace("\n", "/").split("/")
    return next((part for part in reversed(parts) if part.endswith((".service", ".scope"))), None)


def describe(pid: int) -> str:
    name = (files.read(f"/proc/{pid}/comm") or "").strip()
    return f"pid {pid} ({', '.join(filter(None, (name, unit_of(pid)))) or 'unknown'})"


def flag_in(words: list[str], *names: str) -> str | None:
    """The value of a command-line flag, written as `--name value` or `--name=value`."""
    found = None
    for word, following in zip(words, [*words[1:], ""], strict=True):
        name, joined, value = word.partition("=")
        if name in names:
            found = value if joined else following
    return found or None


def flag(pid: int, name: str) -> str | None:
    return flag_in((files.read(f"/proc/{pid}/cmdline") or "").split("\0"), name)


def environment(pid: int) -> dict[str, str]:
    pairs = (entry.partition("=") for entry in (files.read(f"/proc/{pid}/environ") or "").split("\0"))
    return {name: value for name, _, value in pairs if name}


def holding(prefix: str) -> list[int]:
    """The processes that have a file open whose path begins with `prefix`."""
    pids = []
    for pid in filter(str.isdigit, files.listing("/proc") or []):
        for descriptor in files.listing(f"/proc/{pid}/fd") or []:
            with suppress(OSError):
                if os.readlink(f"/proc/{pid}/fd/{descriptor}").startswith(prefix):
                    pids.append(int(pid))
                    break
    return pids
