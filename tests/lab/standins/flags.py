"""Command lines as NVIDIA's Go programs read them: each flag has a variable, and a stranger is fatal."""

import argparse
import os
import sys
from typing import NoReturn

from .cdi import AKS_LIBRARIES, LIBRARIES

VARIABLES = {"container-driver-root": "DRIVER_ROOT_CTR_PATH"}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        sys.exit(f"Incorrect Usage: {message}")


def parse(defaults: dict[str, str | bool | None]) -> argparse.Namespace:
    """A default of None makes the flag required."""
    parser = Parser(prog=os.environ.get("LAB_PROGRAM"), allow_abbrev=False)
    for name, default in defaults.items():
        value = os.environ.get(VARIABLES.get(name, name.upper().replace("-", "_")), default)
        if isinstance(default, bool):
            parser.add_argument(f"--{name}", nargs="?", const=True, default=value, type=_boolean)
        else:
            parser.add_argument(f"--{name}", default=value, required=value is None)
    return parser.parse_args()


def require_driver_root(root: str) -> None:
    if not any(os.path.exists(f"{root}{path}/libnvidia-ml.so.1") for path in (LIBRARIES, AKS_LIBRARIES)):
        sys.exit(f"failed to locate libnvidia-ml.so.1 under the driver root {root}")


def _boolean(text: str) -> bool:
    return text.lower() in ("1", "t", "true")
