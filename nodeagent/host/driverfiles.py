"""Finds the NVIDIA driver that is loaded, the one on disk, and its library."""

import os
import re
from functools import lru_cache
from pathlib import Path

from nodeagent.facts import Driver, KernelModule
from nodeagent.host import files, programs

_VERSION = r"[1-9][0-9]{2,3}(?:\.[0-9]{1,4}){1,2}"
_LIBRARY_DIRECTORIES = ("usr/lib/x86_64-linux-gnu", "usr/lib/aarch64-linux-gnu", "usr/lib64", "usr/lib")


def find_driver(root: Path = Path("/"), kernel: str | None = os.uname().release) -> Driver:
    path = library(root)
    version = re.search(rf"\.so\.({_VERSION})$", path.name) if path else None
    return Driver(_loaded(root), on_disk(root, kernel) if kernel else None, version[1] if version else None)


def parse_version_file(text: str) -> KernelModule | None:
    match = re.match(
        rf"NVRM version: NVIDIA UNIX (Open )?[^\n]*?Kernel Module[^\n]*?\s({_VERSION})\s", text + "\n"
    )
    return KernelModule(match[2], "open" if match[1] else "proprietary") if match else None


def _loaded(root: Path) -> KernelModule | None:
    bare = (files.read(files.inside(root, "sys/module/nvidia/version")) or "").strip()
    found = parse_version_file(files.read(files.inside(root, "proc/driver/nvidia/version")) or "")
    return found or (KernelModule(bare, None) if re.fullmatch(_VERSION, bare) else None)


def on_disk(root: Path, kernel: str) -> KernelModule | None:
    index = files.read(files.inside(root, f"lib/modules/{kernel}/modules.dep")) or ""
    # Debian's packages call it nvidia-current, or nvidia-current-open.
    match = re.search(r"/nvidia(?:-current|-tesla(?:-[0-9]+)?)?(?:-open)?\.ko(?:\.\w+)?(?=:)", index)
    if not match:
        return None
    name = index[index.rfind("\n", 0, match.start()) + 1 : match.end()]
    path = files.inside(root, f"lib/modules/{kernel}/{name}")
    try:
        return _describe(path.absolute(), path.stat().st_ctime_ns)
    except (OSError, ValueError):
        return None


@lru_cache(maxsize=8)
def _describe(path: Path, _changed: int) -> KernelModule:
    """Raises, so that a failed read is not cached."""
    fields = dict(
        re.findall(
            r"^(version|license):\s+(.*)$", programs.run("modinfo", str(path), seconds=10).output, re.M
        )
    )
    if not re.fullmatch(_VERSION, fields.get("version", "")):
        raise ValueError(path)
    return KernelModule(fields["version"], "open" if "GPL" in fields.get("license", "") else "proprietary")


def library(root: Path = Path("/")) -> Path | None:
    """The file that libnvidia-ml.so.1 leads to, searched in the dynamic linker's order."""
    configured = [
        line.strip()
        for name in files.listing(files.inside(root, "etc/ld.so.conf.d")) or []
        for line in (files.read(files.inside(root, f"etc/ld.so.conf.d/{name}")) or "").splitlines()
        if line.startswith("/") and "\0" not in line
    ]
    candidates = (
        files.inside(root, f"{place}/libnvidia-ml.so.1") for place in (*configured, *_LIBRARY_DIRECTORIES)
    )
    return next((path for path in candidates if os.path.isfile(path)), None)
