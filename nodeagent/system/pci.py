"""What GPU Feature Discovery reads from sysfs."""

from contextlib import suppress
from pathlib import Path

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
