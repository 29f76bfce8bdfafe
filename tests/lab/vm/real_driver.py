"""The agent installs Debian's real NVIDIA packages, and must quote the kernel when they find no real GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.lab import image
from tests.lab.api import unwind_on_signals
from tests.lab.guest import Guest
from tests.lab.host import why_not
from tests.lab.layers import LabError, layer

from . import disks, qemu

PACKAGES = disks.VM / "debian-packages"
SKU = "Standard_NC40ads_H100_v5"
DRIVER_LOAD_FAILED = 84


def configuration(fingerprint: str) -> str:
    module, *userspace = PACKAGES.read_text().split()
    source = {"url": "file:/srv/nvidia", "keyUrl": "file:/srv/nvidia/key.asc", "fingerprints": [fingerprint]}
    names = {
        "family": "debian",
        "fromBranch": 100,
        "open": module,
        "proprietary": "nvidia-kernel-dkms",
        "userspace": userspace,
        "fabricManager": "nvidia-fabricmanager",
    }
    return json.dumps(
        {
            "driver": {"version": 550},
            "toolkit": {"enabled": False},
            "devicePlugin": {"enabled": False},
            "sources": {"apt": {"nvidia": source}},
            "tables": {"packages": [names]},
        }
    )


def bake(layers: list[Path], deb: Path, out: Path) -> None:
    """In an nspawn guest, because the module's build would take hours under emulation."""
    guest, root = Guest(f"bake-{os.getpid()}"), out.with_name("baked")
    fingerprint = (layers[0] / "srv/nvidia/fingerprint").read_text().strip()
    install = "cat > /tmp/agent.deb && dpkg --install /tmp/agent.deb"
    try:
        guest.create(layers, {"/root/config.json": configuration(fingerprint)}, [])
        guest.start()
        subprocess.run(guest.command("sh", "-c", install), input=deb.read_bytes(), check=True)
        if subprocess.run(
            guest.command("nodeagent", "bake", f"--sku={SKU}", "--config=/root/config.json")
        ).returncode:
            subprocess.run(guest.command("sh", "-c", "grep -rh error: /var/lib/dkms --include=make.log"))
            raise LabError("nodeagent bake failed")
        # Only the guest sees its files with their true owners.
        root.mkdir()
        pack = guest.command(
            "tar", "--create", "--one-file-system", "--exclude=./var/log/journal/*", "-C/", "."
        )
        with subprocess.Popen(pack, stdout=subprocess.PIPE) as tar:
            subprocess.run(["tar", "--extract", "--numeric-owner", "-C", root], stdin=tar.stdout, check=True)
    finally:
        guest.remove()
    disks.write_disk([root], out)


def main() -> None:
    if reason := why_not():
        raise LabError(reason)
    unwind_on_signals()
    layers, deb = disks.over(disks.debian(), "nvidia", PACKAGES), image.built("deb")
    disk = layer("vm-baked", [layers[0].name, deb, Path(__file__)], lambda out: bake(layers, deb, out))
    with qemu.booted(disk, gpus=1) as vm:
        result = vm.run("nodeagent wait --for driver --timeout 600 2>&1", check=False, timeout=700)
        print(vm.out("journalctl --boot --unit=nodeagent --output=cat"), result.stdout, sep="\n\n")
    if result.returncode != DRIVER_LOAD_FAILED or "an IRQ" not in result.stdout:
        raise LabError(
            f"expected error {DRIVER_LOAD_FAILED} in the kernel's words, but got {result.returncode}"
        )
    print(f"As expected: error {DRIVER_LOAD_FAILED}, in the kernel's words.")


if __name__ == "__main__":
    try:
        main()
    except (LabError, subprocess.CalledProcessError) as error:
        sys.exit(f"lab: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
