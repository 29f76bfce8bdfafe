"""AKS's images carry a CUDA driver that no package owns. Its libraries would shadow GRID's."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from nodeagent.engine.step import Drifted, Fine, Verdict
from nodeagent.errors import Cause
from nodeagent.host import driverfiles, files, programs
from nodeagent.steps import Host, HostStep, replacement

_MARKER = Path("/opt/azure/aks-gpu/dkms-marker")
_BAKED_LIBRARIES = Path("/usr/bin/lib64")


def _versions() -> set[str]:
    """The marker only says where to look. A version counts if its files are there, and are not GRID's."""
    if not _MARKER.exists() or "driver_kind=grid" in (files.read(_MARKER) or ""):
        return set()
    names = "\n".join(files.listing(_BAKED_LIBRARIES) or [])
    found = driverfiles.find_driver()
    grid = {found.on_disk.version} if found.grid and found.on_disk else set()
    return set(re.findall(r"^libnvidia-ml\.so\.([0-9]+\.[0-9.]+)$", names, re.M)) - grid


def remove() -> None:
    for version in _versions():
        if (loaded := driverfiles.find_driver().loaded) and loaded.version == version:
            replacement.unload()
        for release in files.listing("/lib/modules") or []:
            if (module := driverfiles.on_disk(files.ROOT, release)) and module.version == version:
                for path in Path(f"/lib/modules/{release}/updates/dkms").glob("nvidia*.ko*"):
                    path.unlink()
                programs.run("depmod", release)
        shutil.rmtree(f"/var/lib/dkms/nvidia/{version}", ignore_errors=True)
        doomed = [
            path for path in _BAKED_LIBRARIES.iterdir() if path.resolve().name.endswith(f".so.{version}")
        ]
        # The file that shows the version goes last, so that an interrupted removal is taken up again.
        for path in sorted(doomed, key=lambda path: path.name == f"libnvidia-ml.so.{version}"):
            path.unlink()
    programs.run("ldconfig")


@dataclass(frozen=True, kw_only=True)
class BakedDriverGone(HostStep):
    """For a GRID driver that was installed over it."""

    cause = Cause.GPU_CLAIMED

    def check(self, host: Host) -> Verdict:
        if versions := _versions():
            return Drifted(f"the image carries the CUDA driver {min(versions)}: {driverfiles.find_driver()}")
        return Fine("the image carries no CUDA driver")

    def apply(self, host: Host) -> None:
        remove()
