"""Finds the driver that AKS's Ubuntu images are built with, which no package owns.

The image's build compiles the module with DKMS, and leaves the libraries in a directory that the linker
does not search. AKS finishes the install at boot, in the step that the agent replaces.
"""

import re
from pathlib import Path

from nodeagent.model.facts import Driver, KernelModule
from nodeagent.nvidia.driver import driverfiles
from nodeagent.system import files

MARKER = "/opt/azure/aks-gpu/dkms-marker"
# AKS puts the outer directory on the linker's path, but copies the libraries into the inner one.
OUTER_DIRECTORY = "/usr/bin/lib64"
LIBRARIES = "/usr/bin/lib64/lib64"


def versions_in(directory: str, root: Path = files.ROOT) -> set[str]:
    """The driver versions whose NVML library is in that directory."""
    names = "\n".join(files.listing(files.inside(root, directory)) or [])
    return set(re.findall(r"^libnvidia-ml\.so\.([0-9]+\.[0-9.]+)$", names, re.M))


def is_uncontested(root: Path = files.ROOT) -> bool:
    """Whether the linker finds no NVML library other than the image's."""
    library = driverfiles.library(root)
    return library is None or library.is_relative_to(files.inside(root, OUTER_DIRECTORY).resolve())


def module(driver: Driver, root: Path = files.ROOT) -> KernelModule | None:
    """The baked module, if it and its libraries are in place and no other driver has been installed.

    The marker alone proves nothing, because some images keep it and park the driver's files elsewhere.
    """
    if not (driver.on_disk and files.inside(root, MARKER).exists() and is_uncontested(root)):
        return None
    if driver.loaded and driver.loaded.version != driver.on_disk.version:
        return None
    return driver.on_disk if driver.on_disk.version in versions_in(LIBRARIES, root) else None
