"""Kernel modules, and the kernel's log."""

import os
from contextlib import suppress

from nodeagent.host import files, inventory, programs


def has_loaded(module: str) -> bool:
    return (files.read(f"/sys/module/{module}/initstate") or "").strip() == "live"


def load(module: str) -> programs.Result:
    return programs.run("modprobe", module, seconds=300)


def unload(module: str) -> programs.Result:
    return programs.run("modprobe", "-r", module, seconds=120)


def load_id(module: str) -> str:
    """Differs for each load of the module, because sysfs makes its directory anew."""
    return f"{inventory.boot_id()}:{os.stat(f'/sys/module/{module}').st_ino}"


def messages(marker: str) -> list[str]:
    """This boot's lines that hold `marker`, as far as the ring buffer still has them."""
    found: list[str] = []
    with (
        suppress(OSError),
        open("/dev/kmsg", "rb", 0, opener=lambda p, f: os.open(p, f | os.O_NONBLOCK)) as log,
    ):
        while records := log.read(65536):
            texts = (line.partition(";")[2] for line in records.decode(errors="replace").splitlines())
            found = [*found, *(text.replace("\\x0a", " ") for text in texts if marker in text)][-50:]
    return found
