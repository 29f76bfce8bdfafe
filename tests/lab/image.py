"""The guest's root file system, as a stack of cached layers."""

import os
import sys
from functools import cache
from pathlib import Path

from . import host
from .layers import CHECKOUT, LAB, isolated, layer, locked

RECIPES = LAB / "recipes"


def base() -> Path:
    recipe = RECIPES / "base.sh"
    return layer("base", [recipe], lambda out: isolated("sh", recipe, out))


def kubernetes() -> Path:
    recipe = RECIPES / "kubernetes.py"
    return layer("kubernetes", [recipe], lambda out: isolated(sys.executable, recipe, out))


def over(lower: Path, name: str, *inputs: Path | str) -> Path:
    """The changes that recipes/NAME.sh makes to `lower`."""

    def build(out: Path) -> None:
        isolated("sh", RECIPES / "inside.sh", lower, out, CHECKOUT, f"{name}.sh")

    return layer(name, [lower.name, RECIPES / f"{name}.sh", *inputs], build)


@cache
def layers() -> list[Path]:
    """Build what is missing, and return the layers with the topmost first."""
    with locked("tools"):
        host.install_tools()
    debian = base()
    return [
        over(debian, "machine", LAB / "machine", LAB / "standins", os.uname().release),
        over(debian, "archive", LAB / "packages", os.uname().release),
        over(debian, "cluster", LAB / "cluster"),
        over(debian, "agent", CHECKOUT / "requirements/runtime.txt"),
        kubernetes(),
        debian,
    ]
