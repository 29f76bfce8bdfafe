"""What /proc says about other processes."""

import os
import re
import time
from contextlib import suppress

from nodeagent.system import files


def unit_of(pid: int) -> str | None:
    parts = (files.read(f"/proc/{pid}/cgroup") or "").replace("\n", "/").split("/")
    return next((part for part in reversed(parts) if part.endswith((".service", ".scope"))), None)


def pod_of(pid: int) -> str | None:
    """Its uid is in the cgroup or the mounts, and kubelet's log directories give the name."""
    places = (files.read(f"/proc/{pid}/{name}") or "" for name in ("cgroup", "mountinfo"))
    pattern = r"pod([0-9a-f_-]{36})|/pods/([0-9a-f-]{36})/etc-hosts /etc/hosts "
    if not (found := re.search(pattern, "".join(places))):
        return None
    uid = (found[1] or found[2]).replace("_", "-")
    names = [name.split("_") for name in files.listing("/var/log/pods") or [] if name.endswith(uid)]
    return f"pod {'/'.join(names[0][:2]) if names else uid}"


def name(pid: int) -> str:
    return (files.read(f"/proc/{pid}/comm") or "").strip()


def describe(pid: int) -> str:
    return f"pid {pid} ({', '.join(filter(None, (name(pid), unit_of(pid), pod_of(pid)))) or 'unknown'})"


def started_at(pid: int) -> float:
    """On the wall clock. 0 for a process that is out of sight."""
    fields = (files.read(f"/proc/{pid}/stat") or "").rpartition(")")[2].split()
    if not fields:
        return 0
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + int(fields[19]) / os.sysconf("SC_CLK_TCK")


def is_frozen(pid: int) -> bool:
    """Whether a signal, a debugger or the freezer of its cgroup keeps the process from running."""
    state = (files.read(f"/proc/{pid}/stat") or "").rpartition(")")[2].split()[:1]
    group = re.search(r"^0::(.*)$", files.read(f"/proc/{pid}/cgroup") or "", re.M)
    places = [f"{top}{group[1]}" for top in ("/sys/fs/cgroup", "/sys/fs/cgroup/unified")] if group else []
    in_freezer = any("frozen 1" in (files.read(f"{place}/cgroup.events") or "") for place in places)
    return in_freezer or state in (["T"], ["t"])


def words(pid: int) -> list[str]:
    return (files.read(f"/proc/{pid}/cmdline") or "").split("\0")


def flags_in(words: list[str], *names: str) -> list[str]:
    """Each value of a command-line flag, written as `--name value` or `--name=value`."""
    values = []
    for word, following in zip(words, [*words[1:], ""], strict=False):
        name, joined, value = word.partition("=")
        if name in names:
            values.append(value if joined else following)
    return values


def flag_in(words: list[str], *names: str) -> str | None:
    """The value of a command-line flag. The last one wins."""
    values = flags_in(words, *names)
    return values[-1] or None if values else None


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
