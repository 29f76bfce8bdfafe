"""Gathers facts from files, on this machine or under another root. What cannot be read is unknown."""

import hashlib
import os
import re
from contextlib import suppress
from glob import glob
from pathlib import Path

import msgspec

from nodeagent.model import paths
from nodeagent.model.facts import Facts, PciDevice, System
from nodeagent.nvidia.driver import aks_bake
from nodeagent.nvidia.driver.driverfiles import find_driver
from nodeagent.plan import os_installers
from nodeagent.system import files
from nodeagent.system.stored import records, state
from nodeagent.system.units import machines

_AZURE_ASSET_TAG = "7783-7084-3265-9085-8269-3286-77"
_SECURE_BOOT = "sys/firmware/efi/efivars/SecureBoot-8be4df61-93ca-11d2-aa0d-00e098032b8c"
PCI = "/sys/bus/pci/devices"


def _text(root: Path, path: str) -> str:
    return (files.read(files.inside(root, path)) or "").strip()


def release_fields(text: str) -> dict[str, str]:
    fields = {}
    for line in text.lstrip("\ufeff").splitlines():
        key, _, value = line.strip().partition("=")
        fields[key] = re.sub(r"\\(.)", r"\1", value.strip().strip("\"'"))[:200]
    return fields


def parse_os_release(text: str) -> System:
    fields = release_fields(text)
    name, variant = fields.get("ID", "").lower(), fields.get("VARIANT_ID", "").lower()
    release = fields.get("VERSION_ID", "")
    major = release.partition(".")[0]
    # Three systems call themselves azurelinux, so the variant comes first.
    if "azurecontainerlinux" in (name, variant):
        name = "acl"
    elif variant == "osguard":
        name = "osguard"
    elif name == "ol" or "rhel" in (name, *fields.get("ID_LIKE", "").split()):
        # Oracle Linux is a rebuild of RHEL too, but its ID_LIKE names only fedora.
        name = f"rhel-{major}"
    elif name != "flatcar":
        name = "-".join(filter(None, (name, release if name == "ubuntu" else major)))
    title = fields.get("PRETTY_NAME") or f"{fields.get('NAME', '')} {release}".strip()
    return System(name or "unknown", title or "an unknown OS", release if fields else None)


def pci(root: Path = files.ROOT) -> tuple[tuple[PciDevice, ...] | None, tuple[PciDevice, ...]]:
    """NVIDIA's GPUs and NVSwitches. The class tells them from each other and from audio functions."""
    addresses = files.listing(files.inside(root, PCI))
    gpus, switches = [], []
    for address in addresses or []:
        directory = files.inside(root, f"{PCI}/{address}")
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


def pci_gpus() -> tuple[PciDevice, ...]:
    """This machine's. Empty too where the bus cannot be seen."""
    return pci()[0] or ()


def _number(path: Path) -> int:
    try:
        return int(files.read(path) or "", 16)
    except ValueError:
        return 0


def boot_id(root: Path = files.ROOT) -> str:
    return _text(root, "proc/sys/kernel/random/boot_id")


def machine(root: Path = files.ROOT, gpus: tuple[PciDevice, ...] | None = None) -> str:
    """Tells this machine from the one that its image was made on, and with `gpus`, from itself resized."""
    # product_uuid is for root only, so other users merely find that nothing remembered applies.
    parts = [_text(root, "etc/machine-id"), _text(root, "sys/class/dmi/id/product_uuid")]
    parts += sorted(f"{gpu.device:x}:{gpu.subsystem:x}" for gpu in gpus or ())
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:32]


def _secure_boot(root: Path) -> bool | None:
    if variable := files.read(files.inside(root, _SECURE_BOOT)):
        return variable.endswith("\x01")
    return False if files.listing(files.inside(root, "sys/firmware")) is not None else None


def tags(root: Path = files.ROOT) -> dict[str, str]:
    """The VM's tags from IMDS's last answer, which only root may read."""
    try:
        return msgspec.json.decode(state.content(paths.TAGS, root) or b"{}", type=dict[str, str])
    except (msgspec.DecodeError, UnicodeError):
        return {}


def gather(root: Path = files.ROOT) -> Facts:
    gpus, switches = pci(root)
    kernel = _text(root, "proc/sys/kernel/osrelease") or None
    stored = state.load(root)
    size = stored.size
    current = bool(size and size.boot_id == boot_id(root))
    if size and not (current or size.machine == machine(root, gpus)):
        size = None
    places = [root, *(files.inside(root, str(machines.Machine(name).disk)) for name in machines.FLEX_NAMES)]
    units = [files.inside(place, str(paths.UNITS)) for place in places]
    # Path.glob would raise for a user who may not enter /var/lib/machines.
    drop_ins = [
        Path(name) for place in units for name in glob(f"*.service.d/{paths.DROP_IN}", root_dir=place)
    ]
    system = parse_os_release(_text(root, "etc/os-release") or _text(root, "usr/lib/os-release"))
    driver, upgrade = find_driver(root, kernel), records.upgrade(root)
    return Facts(
        system=system,
        arch=os.uname().machine if root == files.ROOT else _text(root, "proc/sys/kernel/arch") or "x86_64",
        kernel=kernel,
        secure_boot=_secure_boot(root),
        azure=_text(root, "sys/class/dmi/id/chassis_asset_tag") == _AZURE_ASSET_TAG,
        size=size.name if size else None,
        switched_on=size.tags if size else frozenset(),
        size_is_current=current,
        tags=tags(root),
        gpus=gpus,
        switches=switches,
        remembered_gpus=stored.gpus.count if stored.gpus and stored.gpus.machine == machine(root) else None,
        driver=driver,
        driver_has_worked=stored.cuda_passed is not None or upgrade is not None,
        last_allocator=stored.allocator,
        baked=aks_bake.module(driver, root),
        installed_by_agent=stored.driver,
        sysexts_by_agent=frozenset(stored.sysexts),
        mig_by_agent=stored.mig,
        units_by_agent=frozenset(path.parent.stem for path in drop_ins),
        upgrade=upgrade,
        flex_node=machines.is_flex_host(root),
        os_installers=os_installers.enabled_units(root, system.name),
        gke_node=os_installers.is_gke_node(root),
    )
