"""Room on the file systems that an install writes to."""

import os
from collections import Counter
from pathlib import Path

from nodeagent.model.errors import Cause, Failure

_INODES_PER_MIB = 20

# MiB: the unpacked files, the downloads, the build tree and the initramfs.
DRIVER = {"/usr": 1500, "/var/lib/nodeagent": 1000, "/tmp": 200, "/boot": 50}
COMPANIONS = {"/usr": 200, "/var/lib/nodeagent": 100}
SYSEXTS = {"/var/lib/nodeagent": 2000}
RUNFILE_MIB = 1500  # What a runfile unpacks to, with its build tree.


def allows_programs(path: Path) -> bool:
    """Whether a program at that path, which need not exist yet, could be run."""
    existing = next(each for each in (path, *path.parents) if each.exists())
    return not os.statvfs(existing).f_flag & os.ST_NOEXEC


def require(needs: dict[str, int]) -> None:
    """Raise Failure unless each path has its MiB free. Paths that share a file system add up."""
    total: Counter[Path] = Counter()
    for place, mebibytes in needs.items():
        path = Path(place).resolve()
        mount = next(each for each in (path, *path.parents) if os.path.ismount(each))
        total[mount] += mebibytes
    short = []
    for mount, mebibytes in total.items():
        room = os.statvfs(mount)
        if room.f_flag & os.ST_RDONLY:
            why = f"{mount} is read-only"
            if mount == Path("/usr"):
                why += ", as it is while a sysext is merged"
            raise Failure(Cause.FILE_ACCESS_FAILED, why)
        free = room.f_bavail * room.f_frsize // 2**20
        if free < mebibytes:
            short.append(f"{mount} needs {mebibytes} MiB and has {free}")
        if room.f_files and room.f_favail < mebibytes * _INODES_PER_MIB:  # btrfs does not count them.
            short.append(f"{mount} needs {mebibytes * _INODES_PER_MIB} inodes and has {room.f_favail}")
    if short:
        raise Failure(Cause.DISK_FULL, "; ".join(short))
