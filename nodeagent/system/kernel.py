"""The kernel modules that are loaded."""

import os

from nodeagent.system import files, identity


def has_loaded(module: str) -> bool:
    return (files.read(f"/sys/module/{module}/initstate") or "").strip() == "live"


def load_id(module: str) -> str:
    """An id that differs for each load of the module, because sysfs makes its directory anew."""
    return f"{identity.boot_id()}:{os.stat(f'/sys/module/{module}').st_ino}"
