"""Finds the NVIDIA driver that is loaded, the one on disk, and its library."""

import os
import re
from functools import lru_cache
from pathlib import Path

from nodeagent.facts import Driver, KernelModule, version_key
from nodeagent.host import files, programs

_VERSION = r"[1-9][0-9]{2,3}(?:\.[0-9]{1,4}){1,2}"
_LIBRARY_DIRECTORIES = ("usr/lib/x86_64-linux-gnu", "usr/lib/aarch64-linux-gnu", "usr/lib64", "usr/lib")
LIBRARY_LINKS = tuple(f"/{place}/libnvidia-ml.so.1" for place in _LIBRARY_DIRECTORIES[:3])


def find_driver(root: Path = files.ROOT, kernel: str | None = os.uname().release) -> Driver:
    path = library(root)
    version = re.search(rf"\.so\.({_VERSION})$", path.name) if path else None
    grid = os.path.isfile(files.inside(root, "usr/bin/nvidia-gridd"))
    return Driver(
        _loaded(root), on_disk(root, kernel) if kernel else None, version[1] if version else None, grid
    )


def newest_kernel() -> str:
    """The one that boots next, as boot loaders choose by default."""
    names = [
        name
        for name in files.listing("/lib/modules") or []
        if os.path.exists(f"/lib/modules/{name}/modules.dep")
    ]
    return max(names, key=version_key, default=os.uname().release)


def is_indexed(kernel: str, module: str) -> bool:
    """A file's name may have hyphens where the module's has underscores."""
    indexes = (files.read(f"/lib/modules/{kernel}/modules.{name}") or "" for name in ("dep", "builtin"))
    return any(f"/{module}.ko" in index.replace("-", "_") for index in indexes)


def unindexed(root: Path, kernel: str) -> Path | None:
    """A sysext can add a module, but cannot add it to the index."""
    directory = files.inside(root, f"lib/modules/{kernel}")
    globs = (
        f"{place}/nvidia.ko*" for place in ("extra", "extra/*", "updates", "video", "kernel/drivers/video")
    )
    return next((path for glob in globs for path in sorted(directory.glob(glob))), None)


def parse_version_file(text: str) -> KernelModule | None:
    match = re.match(
        rf"NVRM version: NVIDIA UNIX (Open )?[^\n]*?Kernel Module[^\n]*?\s({_VERSION})\s", text[:500] + "\n"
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
    if match:
        name = index[index.rfind("\n", 0, match.start()) + 1 : match.end()]
        path = files.inside(root, f"lib/modules/{kernel}/{name}")
    elif not (path := unindexed(root, kernel) or Path()).name:
        return None
    try:
        return _describe(path.absolute(), (path.stat().st_ctime_ns, path.stat().st_ino))
    except (OSError, ValueError):
        return None


@lru_cache(maxsize=8)
def _describe(path: Path, _changed: object) -> KernelModule:
    """Raises, so that a failed read is not cached."""
    fields = dict(
        re.findall(
            r"^(version|license):\s+(.*)$", programs.run("modinfo", str(path), seconds=10).output, re.M
        )
    )
    if not re.fullmatch(_VERSION, fields.get("version", "")):
        raise ValueError(path)
    return KernelModule(fields["version"], "open" if "GPL" in fields.get("license", "") else "proprietary")


def library(root: Path = files.ROOT) -> Path | None:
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
    return next((path.resolve() for path in candidates if os.path.isfile(path)), None)
