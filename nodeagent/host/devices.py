"""NVIDIA's device nodes, and their links under /dev/char."""

import os
import re
import stat
from contextlib import suppress

from nodeagent.errors import Cause, Failure
from nodeagent.host import files, inventory, kernel, programs

Numbers = tuple[int, int]


def expected() -> dict[str, Numbers]:
    """The nodes of the modules that are loaded. The driver numbers its GPUs from 0."""
    characters = (files.read("/proc/devices") or "").partition("Block devices")[0]
    majors = {name: int(major) for major, name in re.findall(r"^ *([0-9]+) (nvidia\S*)$", characters, re.M)}
    nodes = {}
    if major := majors.get("nvidia") or majors.get("nvidia-frontend"):
        count = sum(not gpu.reserved for gpu in inventory.pci()[0] or ())
        nodes = {f"/dev/nvidia{minor}": (major, minor) for minor in range(count)} | {
            "/dev/nvidiactl": (major, 255)
        }
        if kernel.has_loaded("nvidia_modeset"):
            nodes["/dev/nvidia-modeset"] = (major, 254)
    if major := majors.get("nvidia-uvm"):
        nodes |= {"/dev/nvidia-uvm": (major, 0), "/dev/nvidia-uvm-tools": (major, 1)}
    return nodes


def numbers(path: str) -> Numbers | None:
    """Those of the file that is there: 0:0 if it is not a device, and None if there is none."""
    try:
        number = os.stat(path).st_rdev
    except OSError:
        return None
    return os.major(number), os.minor(number)


def missing_nodes() -> list[str]:
    return [path for path in expected() if not os.path.exists(path)]


def make_nodes() -> None:
    nodes = expected()
    if not programs.find("nvidia-modprobe"):
        for path in missing_nodes():
            os.mknod(path, stat.S_IFCHR, os.makedev(*nodes[path]))
            os.chmod(path, 0o666)
        return
    # NVIDIA's tool honours the module's options for mode and owner. With -u, one -c makes both nodes.
    minors = [word for path, (_, minor) in nodes.items() if "-" not in path for word in ("-c", str(minor))]
    for arguments in (minors, ["-u", "-c", "0"], ["-m"] * ("/dev/nvidia-modeset" in nodes)):
        if arguments and not (result := programs.run("nvidia-modprobe", *arguments)).ok:
            raise Failure(Cause.DEVICE_NODES_FAILED, result.why)


def missing_links() -> dict[str, str]:
    nodes = expected()
    # MIG's and NVSwitch's nodes come and go, so they are linked as they are found.
    for directory in ("/dev", "/dev/nvidia-caps"):
        for name in files.listing(directory) or []:
            if name.startswith("nvidia") and (found := numbers(f"{directory}/{name}")) and found[0]:
                nodes.setdefault(f"{directory}/{name}", found)
    links = {f"/dev/char/{major}:{minor}": path for path, (major, minor) in nodes.items()}
    return {link: path for link, path in links.items() if not os.path.islink(link)}


def make_links() -> None:
    """systemd knows a container's devices by these links. A reload without them takes its GPUs away."""
    for link, path in missing_links().items():
        os.makedirs("/dev/char", exist_ok=True)
        with suppress(FileExistsError):
            os.symlink(os.path.relpath(path, "/dev/char"), link)
