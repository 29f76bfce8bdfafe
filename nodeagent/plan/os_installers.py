"""Finds the driver installer that an operating system or a cloud brings with it."""

import os
from pathlib import Path

from nodeagent.system import files
from nodeagent.system.units import unit_files

_FLATCAR_UNIT = "nvidia.service"
# The first chooses and loads the module. Later images of EKS have the other two in its place.
_EKS_UNITS = ("nvidia-kmod-load.service", "nvidia-setup.service", "nvidia-ldcache-update.service")
_GKE_FILES = ("etc/systemd/system/kube-node-configuration.service", "home/kubernetes/bin/configure-helper.sh")


def enabled_units(root: Path, system: str) -> tuple[str, ...]:
    """The units of the OS `system` that install or load an NVIDIA driver at each boot."""
    candidates = (_FLATCAR_UNIT,) if system == "flatcar" else _EKS_UNITS
    return tuple(unit for unit in candidates if unit_files.starts_at_boot(root, unit))


def is_gke_node(root: Path) -> bool:
    """Whether GKE set this node up. Its installer is a pod, which may arrive at any time."""
    return any(os.path.exists(files.inside(root, path)) for path in _GKE_FILES)
