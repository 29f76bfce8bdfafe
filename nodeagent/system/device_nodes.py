"""The driver's device nodes, and their links under /dev/char."""

import glob
import os
import re
import stat
from contextlib import suppress
from pathlib import Path

from nodeagent.system import files, kernel, pci_bus
from nodeagent.system.units.machines import HOST, Machine

Numbers = tuple[int, int]  # Major and minor.
# Every node that a container may have been given, also by somebody else.
_NODE_PATTERNS = ("/dev/nvidia*", "/dev/nvidia-caps*/*", "/dev/gdrdrv*")
_CAPABILITIES = Path("/proc/driver/nvidia/capabilities")


def major_of(name: str) -> int | None:
    characters = (files.read("/proc/devices") or "").partition("Block devices")[0]
    found = re.search(rf"^ *([0-9]+) {name}$", characters, re.M)
    return int(found[1]) if found else None


def capabilities() -> dict[int, Path]:
    """The capability files of the MIG instances, by minor number. Making an instance makes no node for it."""
    by_minor = {}
    for path in _CAPABILITIES.glob("gpu*/mig/gi*/**/access"):
        if minor := re.search(r"Minor: ([0-9]+)", files.read(path) or ""):
            by_minor[int(minor[1])] = path
    return by_minor


def expected() -> dict[str, Numbers]:
    """The nodes of the modules that are loaded. The driver numbers its GPUs from 0."""
    nodes = {}
    if major := major_of("nvidia") or major_of("nvidia-frontend"):
        count = sum(not gpu.reserved for gpu in pci_bus.gpus())
        nodes = {f"/dev/nvidia{minor}": (major, minor) for minor in range(count)}
        nodes["/dev/nvidiactl"] = (major, 255)
        if kernel.has_loaded("nvidia_modeset"):
            nodes["/dev/nvidia-modeset"] = (major, 254)
    if major := major_of("nvidia-uvm"):
        nodes |= {"/dev/nvidia-uvm": (major, 0), "/dev/nvidia-uvm-tools": (major, 1)}
    if major := major_of("nvidia-caps"):
        nodes |= {f"/dev/nvidia-caps/nvidia-cap{minor}": (major, minor) for minor in capabilities()}
    return nodes


def numbers(path: str) -> Numbers | None:
    """A file's major and minor numbers: 0:0 if it is not a device, and None if it is missing."""
    try:
        number = os.stat(path).st_rdev
    except (OSError, ValueError):
        return None
    return os.major(number), os.minor(number)


def make_node(path: str, major: int, minor: int) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    os.mknod(path, stat.S_IFCHR, os.makedev(major, minor))
    os.chmod(path, 0o444 if "nvidia-caps/" in path else 0o666)


def missing_links(machine: Machine = HOST) -> dict[str, str]:
    """The links that /dev/char lacks, each with the node that it should lead to."""
    nodes = expected()
    # Other nodes come and go, such as the NVSwitches', so they are linked as they are found.
    for pattern in _NODE_PATTERNS:
        for path in sorted(glob.glob(pattern)):
            major, minor = numbers(path) or (0, 0)
            if major:
                nodes.setdefault(path, (major, minor))
    links = {str(machine.view / f"dev/char/{major}:{minor}"): path for path, (major, minor) in nodes.items()}
    return {link: path for link, path in links.items() if not os.path.islink(link)}


def make_links(machine: Machine = HOST) -> None:
    """Make the missing links under /dev/char.

    systemd knows a container's devices by these links. A reload without them takes its GPUs away.
    """
    for link, path in missing_links(machine).items():
        os.makedirs(os.path.dirname(link), exist_ok=True)
        with suppress(FileExistsError):
            os.symlink(os.path.relpath(path, "/dev/char"), link)
