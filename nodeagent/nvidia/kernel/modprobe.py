"""Loads and unloads kernel modules, also those that a sysext brings."""

import os
import shutil
from pathlib import Path

from nodeagent.model import paths
from nodeagent.nvidia.driver import driverfiles
from nodeagent.system import files, programs


def load(module: str) -> programs.Result:
    return programs.run("modprobe", *_private_index(module), module, seconds=300)


def _private_index(module: str) -> list[str]:
    """modprobe's arguments for a sysext's modules. With /usr read-only, links in /run are indexed."""
    release = os.uname().release
    source = Path(f"/lib/modules/{release}")
    mirror = paths.MODULE_INDEX / f"lib/modules/{release}"
    if driverfiles.is_indexed(release, "nvidia") or not driverfiles.unindexed(files.ROOT, release):
        return []
    if module == "nvidia" or not mirror.exists():
        shutil.rmtree(mirror, ignore_errors=True)
        mirror.mkdir(parents=True)
        for path in source.iterdir():
            if path.is_dir() or path.name in ("modules.order", "modules.builtin", "modules.builtin.modinfo"):
                (mirror / path.name).symlink_to(path)
        programs.run("depmod", "-b", str(paths.MODULE_INDEX), release, seconds=300)
    return ["-d", str(paths.MODULE_INDEX)]


def unload(module: str) -> programs.Result:
    private = ["-d", str(paths.MODULE_INDEX)] if paths.MODULE_INDEX.exists() else []
    return programs.run("modprobe", *private, "-r", module, seconds=120)
