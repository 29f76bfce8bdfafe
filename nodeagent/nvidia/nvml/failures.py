"""Turns NVML's errors into failures, and tells the driver's from the probe's own."""

import os
import re

from nodeagent.model.errors import Cause, Failure
from nodeagent.nvidia.driver import driverchanges
from nodeagent.nvidia.driver.driverfiles import find_driver
from nodeagent.nvidia.kernel import obstacles
from nodeagent.system import programs

_NVML_TIMEOUT = 10
_NVML_CORRUPT_INFOROM = 14
_NVML_VERSION_MISMATCH = 18
_NVML_NOT_READY = 27
# These errors are about the process that asked: its rights, its memory, or a library that it cannot load.
_NVML_OWN_ERRORS = (4, 12, 13, 17, 20)


class ProbeBroken(Failure):
    """The probe itself has failed, which says nothing about the driver."""


def fabric_manager_version() -> str | None:
    """The version of the installed fabric manager, as the program itself reports it."""
    found = re.search(r"[0-9]+\.[0-9.]+", programs.run("nv-fabricmanager", "--version", seconds=5).output)
    return found[0] if found else None


def _mismatch() -> Failure:
    """The failure for a library and a loaded module of different versions, with what is known of why."""
    driver = find_driver()
    kernel = os.uname().release
    shadow = (
        obstacles.shadowed_library(driver)
        or obstacles.shadowed_module(driver, kernel)
        or obstacles.stale_initramfs(driver, kernel)
    )
    disk_is_mismatched = driver.on_disk and driver.on_disk.version != driver.library
    reboot_helps = not shadow and not disk_is_mismatched
    parts = [f"{driver} · fabric manager {fabric_manager_version() or 'none'}"]
    if not shadow and (transaction := driverchanges.to_blame(driver)):
        parts.append(f"changed by {transaction}")
    if not reboot_helps:
        parts.append("a reboot will not help")
    if shadow:
        parts.append(shadow.message)
    return Failure(shadow.cause if shadow else Cause.DRIVER_MISMATCH, "; ".join(parts), reboot=reboot_helps)


def failure_of(code: int, text: str) -> Failure:
    if code == _NVML_VERSION_MISMATCH:
        return _mismatch()
    if code in _NVML_OWN_ERRORS:
        return ProbeBroken(Cause.NVML_FAILED, text)
    cause = Cause.CORRUPT_INFOROM if code == _NVML_CORRUPT_INFOROM else Cause.NVML_FAILED
    return Failure(cause, text, transient=code in (_NVML_TIMEOUT, _NVML_NOT_READY))
