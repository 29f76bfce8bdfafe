"""Kernel modules, and the kernel's log."""

import os
import shutil
from collections import deque
from pathlib import Path

from nodeagent.model import paths
from nodeagent.nvidia.driver import driverfiles
from nodeagent.nvidia.kernel import follower
from nodeagent.plan import inventory
from nodeagent.system import files, programs


def has_loaded(module: str) -> bool:
    return (files.read(f"/sys/module/{module}/initstate") or "").strip() == "live"


def load(module: str) -> programs.Result:
    return programs.run("modprobe", *_private_index(module), module, seconds=300)


def _private_index(module: str) -> list[str]:
    """With /usr read-only, the index of a sysext's modules is made in /run, over links to them."""
    release = os.uname().release
    source, mirror = Path(f"/lib/modules/{release}"), paths.MODULE_INDEX / f"lib/modules/{release}"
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


def load_id(module: str) -> str:
    """Differs for each load of the module, because sysfs makes its directory anew."""
    return f"{inventory.boot_id()}:{os.stat(f'/sys/module/{module}').st_ino}"


def messages(marker: str) -> list[str]:
    """This boot's lines that hold `marker`, as far as the ring buffer still has them."""
    try:
        return list(deque((text for _, text in follower.records() if marker in text), maxlen=50))
    except OSError:
        return []
