"""NVIDIA's container runtime: its configuration, and whether it would start a container."""

import os
import shutil
import tomllib
from typing import Any

from nodeagent.model.errors import Cause, Failure
from nodeagent.system import files, programs
from nodeagent.system.units.machines import HOST, Machine

CONFIG = "/etc/nvidia-container-runtime/config.toml"
ACCEPT_VARIABLE = "accept-nvidia-visible-devices-envvar-when-unprivileged"
RUNTIME = "nvidia-container-runtime"
# NVIDIA's runtime looks for runc here, after the PATH of the process that calls it.
_STANDARD_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def _settings(machine: Machine) -> dict[str, Any]:
    try:
        return tomllib.loads((files.read(machine.seen(CONFIG)) or "").removeprefix("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise Failure(Cause.RUNTIME_MISMATCH, f"NVIDIA's runtime cannot read {CONFIG}: {error}") from None


def trusts_the_variable(machine: Machine = HOST) -> bool:
    """Whether the runtime gives an unprivileged container the GPUs in its NVIDIA_VISIBLE_DEVICES."""
    return _settings(machine).get(ACCEPT_VARIABLE) is not False


def locate(program: str, search_path: str) -> str | None:
    """The real path at which NVIDIA's runtime would find a program."""
    found = shutil.which(program, path=f"{search_path}:{_STANDARD_PATH}".lstrip(":"))
    return os.path.realpath(found) if found else None


def low_level_runtime(search_path: str) -> str | None:
    """The runc or crun to which NVIDIA's runtime on the host hands each container."""
    section = _settings(HOST).get(RUNTIME)
    named = section.get("runtimes") if isinstance(section, dict) else None
    candidates = named if isinstance(named, list) else ["runc", "crun"]
    for name in candidates:
        if found := locate(str(name), search_path):
            return found
    return None


def why_unusable(program: str, search_path: str, machine: Machine = HOST) -> str | None:
    """Why NVIDIA's runtime would start no container. With --version it reads its file, and runs runc."""
    inside = ["chroot", str(machine.view)] if machine.name else []
    path = f"{search_path}:{_STANDARD_PATH}".lstrip(":")
    result = programs.run(*inside, program, "--version", seconds=10, env={"PATH": path})
    if result.ok or result.timed_out:
        return None
    return f"{program} fails ({result.why}); check that it exists, and {CONFIG}"
