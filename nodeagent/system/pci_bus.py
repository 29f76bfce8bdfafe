"""What GPU Feature Discovery reads from sysfs."""

import os
from contextlib import suppress
from pathlib import Path

from nodeagent.model.facts import PciDevice
from nodeagent.system import files

_VENDOR_SPECIFIC = 0x09


def parse_vgpu_host(config: bytes) -> tuple[str, str] | None:
    """The driver version and branch of a vGPU's host, from the PCI configuration space. None for no vGPU."""
    with suppress(IndexError):
        at = config[0x34] if config[0x06] & 0x10 else 0
        for _ in range(48):  # A chain may loop.
            if at and config[at] == _VENDOR_SPECIFIC and config[at + 3 : at + 5] == b"VF":
                records = config[at + 5 : at + config[at + 2]]
                while len(records) > 1 and records[0] and records[1]:
                    records = records[records[1] :]
                version, branch = (records[n : n + 10].strip(b"\0").decode(errors="ignore") for n in (2, 12))
                return (version, branch) if records[:1] == b"\0" else ("", "")
            at = at and config[at + 1]
    return None


def vgpu_host(address: str) -> tuple[str, str] | None:
    try:
        with open(Path("/sys/bus/pci/devices", address, "config"), "rb", 0) as file:
            return parse_vgpu_host(file.read(256))
    except OSError:
        return None


def pci_class(address: str) -> str:
    return (files.read(Path("/sys/bus/pci/devices", address, "class")) or "").strip()


def product_name() -> str:
    return (files.read("/sys/class/dmi/id/product_name") or "").strip()


DEVICES = "/sys/bus/pci/devices"


def nvidia_devices(root: Path = files.ROOT) -> tuple[tuple[PciDevice, ...] | None, tuple[PciDevice, ...]]:
    """NVIDIA's GPUs and NVSwitches. The class tells them from each other and from audio functions."""
    addresses = files.listing(files.inside(root, DEVICES))
    gpus, switches = [], []
    for address in addresses or []:
        directory = files.inside(root, f"{DEVICES}/{address}")
        if _number(directory / "vendor") != 0x10DE or not (device := _number(directory / "device") & 0xFFFF):
            continue
        driver = None
        with suppress(OSError):
            driver = os.path.basename(os.readlink(directory / "driver"))
        found = PciDevice(address, device, _number(directory / "subsystem_device"), driver)
        kind = _number(directory / "class") >> 8
        if kind in (0x0300, 0x0302):
            gpus.append(found)
        elif kind == 0x0680:
            switches.append(found)
    return None if addresses is None else tuple(gpus), tuple(switches)


def gpus() -> tuple[PciDevice, ...]:
    """This machine's. Empty too where the bus cannot be seen."""
    return nvidia_devices()[0] or ()


def _number(path: Path) -> int:
    try:
        return int(files.read(path) or "", 16)
    except ValueError:
        return 0
