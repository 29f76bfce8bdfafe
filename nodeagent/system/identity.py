"""Which machine, boot and operating system this is, read from files under any root."""

import hashlib
import re
from pathlib import Path

from nodeagent.model.facts import PciDevice, System
from nodeagent.system import files

_AZURE_ASSET_TAG = "7783-7084-3265-9085-8269-3286-77"
_SECURE_BOOT = "sys/firmware/efi/efivars/SecureBoot-8be4df61-93ca-11d2-aa0d-00e098032b8c"


def text_at(root: Path, path: str) -> str:
    return (files.read(files.inside(root, path)) or "").strip()


def release_fields(text: str) -> dict[str, str]:
    """The KEY=VALUE lines of an os-release file, unquoted."""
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
        version = release if name == "ubuntu" else major
        name = "-".join(filter(None, (name, version)))
    title = fields.get("PRETTY_NAME") or f"{fields.get('NAME', '')} {release}".strip()
    return System(name or "unknown", title or "an unknown OS", release if fields else None)


def boot_id(root: Path = files.ROOT) -> str:
    return text_at(root, "proc/sys/kernel/random/boot_id")


def is_azure(root: Path = files.ROOT) -> bool:
    return text_at(root, "sys/class/dmi/id/chassis_asset_tag") == _AZURE_ASSET_TAG


def machine(root: Path = files.ROOT, gpus: tuple[PciDevice, ...] | None = None) -> str:
    """Tells this machine from the one that its image was made on, and with `gpus`, from itself resized."""
    # product_uuid is for root only, so other users merely find that nothing remembered applies.
    parts = [text_at(root, "etc/machine-id"), text_at(root, "sys/class/dmi/id/product_uuid")]
    parts += sorted(f"{gpu.device:x}:{gpu.subsystem:x}" for gpu in gpus or ())
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:32]


def secure_boot(root: Path) -> bool | None:
    """Whether Secure Boot is on. None where the firmware's settings cannot be seen."""
    if variable := files.read(files.inside(root, _SECURE_BOOT)):
        return variable.endswith("\x01")
    if files.listing(files.inside(root, "sys/firmware")) is None:
        return None
    return False
