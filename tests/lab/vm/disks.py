"""The VM's disks, built outside qemu from the lab's cached layers."""

import subprocess
from pathlib import Path

from tests.lab import host, image
from tests.lab.layers import CHECKOUT, LAB, isolated, layer, locked

VM = LAB / "vm"
RECIPES = VM / "recipes"
TOOLS = ["qemu-system-x86_64:qemu-system-x86", "mke2fs:e2fsprogs"]


def over(lower: list[Path], name: str, *inputs: Path) -> list[Path]:
    """`lower`, topped with the changes that recipes/NAME.sh makes to it."""

    def build(out: Path) -> None:
        stack = ":".join(map(str, lower))
        isolated("sh", image.RECIPES / "inside.sh", stack, out, CHECKOUT, f"../vm/recipes/{name}.sh")

    return [layer(f"vm-{name}", [lower[0].name, RECIPES / f"{name}.sh", *inputs], build), *lower]


def debian() -> list[Path]:
    """Debian 13 with its kernel, as layers with the topmost first."""
    with locked("tools"):
        host.install_tools()
        subprocess.run([CHECKOUT / "packaging/need.sh", *TOOLS], check=True)
    return over(over([image.base()], "kernel"), "bootable", VM / "guest")


def write_disk(layers: list[Path], out: Path) -> None:
    isolated("sh", RECIPES / "disk.sh", ":".join(map(str, layers)), out)


def container_linux() -> Path:
    """A disk that calls itself Azure Container Linux, with a driver sysext in its own registry."""
    layers = over(debian(), "acl", VM / "driver", LAB / "os-release/acl")
    return layer("vm-disk", [layers[0].name, RECIPES / "disk.sh"], lambda out: write_disk(layers, out))
