"""The host's containerd.service: its release, its files, and whether it is kubelet's."""

import os
import re
from functools import lru_cache
from pathlib import Path

from nodeagent.kube import grpc
from nodeagent.kube.kubelet_startup import Startup
from nodeagent.kube.runtimes.containerd_config import Configuration
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.facts import version_key
from nodeagent.system import processes, programs
from nodeagent.system.units import systemd, unit_commands

UNIT = "containerd.service"
_OTHER_RUNTIMES = ("crio.service", "cri-docker.service")


def _program() -> str | None:
    """The containerd binary that the unit runs, which need not be the first on the PATH."""
    words = unit_commands.of(UNIT).words
    for word in words[:2]:  # The first may be a wrapper, such as env.
        if Path(word).name == "containerd":
            return programs.find(word)
    return programs.find("containerd")


def version() -> str | None:
    """The installed containerd's version, or None where it is not installed."""
    program = _program()
    return _version(program, os.stat(program).st_ctime_ns) if program else None


@lru_cache(maxsize=1)
def _version(program: str, _changed: int) -> str:
    """Ask the program for its version. `_changed` is only part of the cache's key."""
    result = programs.run(program, "--version")
    if match := re.search(r"\sv?([0-9]+\.[0-9]+\.[0-9]+)", result.output):
        return match[1]
    raise Failure(Cause.CONTAINERD_FAILED, f"{program} does not tell its version: {result.why}")


def configuration() -> Configuration:
    """containerd's configuration, from the file that the unit names, as the installed release reads it."""
    named = processes.flag_in(unit_commands.of(UNIT).words, "--config", "-c") or "/etc/containerd/config.toml"
    if not os.path.isabs(named):
        raise Failure(
            Cause.CONTAINERD_FAILED, f"{UNIT} names its configuration as {named}; give the whole path"
        )
    return Configuration(Path(named), version_key(version() or ""))


def configuration_variable() -> str | None:
    """The variable that names the file, as CONTAINERD_CONFIG does on Azure Container Linux and Flatcar."""
    written = processes.flag_in(unit_commands.of(UNIT).written, "--config", "-c") or ""
    found = re.fullmatch(r"\$\{(\w+)\}|\$(\w+)", written)
    if not found:
        return None
    return found[1] or found[2]


def search_path() -> str:
    """The PATH on which containerd looks for runc, before the standard directories."""
    return unit_commands.of(UNIT).environment.get("PATH", "")


def socket() -> str:
    return processes.flag_in(unit_commands.of(UNIT).words, "--address", "-a") or configuration().socket


def why_not_used_by_kubelet(startup: Startup | None) -> str | None:
    """Why this containerd is not known to be the runtime that kubelet uses. None if it is."""
    if not (version() and systemd.unit(UNIT).exists):
        return "containerd is not installed"
    if not startup:
        return "no kubelet is installed yet"
    if startup.machine.name:
        return f"kubelet runs in {startup.machine.name}"
    elsewhere = f"kubelet's runtime is on {startup.socket}"
    # PID 1 listens on behalf of a unit that its socket starts.
    listener = grpc.listener(startup.socket) or 0
    if listener > 1:
        return None if processes.unit_of(listener) == UNIT else elsewhere
    if not startup.named_socket and any(systemd.unit(other).exists for other in _OTHER_RUNTIMES):
        return "kubelet has yet to name one of this host's runtimes"
    try:
        own = socket()
    except Failure:
        own = "/run/containerd/containerd.sock"  # Its broken file matters only if it is kubelet's.
    return None if os.path.realpath(own) == os.path.realpath(startup.socket) else elsewhere


def started_after(configuration: Configuration) -> bool:
    """Whether the running containerd has read these files, so that a restart could change nothing."""
    started = int(systemd.get(UNIT, "ExecMainStartTimestamp", "t", "Service")) / 1e6
    return all(file.path.stat().st_ctime < started for file in configuration.files if file.path.exists())


def why_no_restart(has_pods: bool) -> str | None:
    """What a restart of containerd would harm. None if a restart is safe."""
    if not systemd.unit(UNIT).active:
        return None
    if others := systemd.stopped_with(UNIT):
        return f"a restart would take {', '.join(others)} with it"
    if has_pods and systemd.get(UNIT, "KillMode", interface="Service") not in ("process", "none"):
        return "with its KillMode a restart would end all pods"
    return None


def why_invalid(configuration: Configuration) -> str | None:
    """Why containerd, or its CRI plugin, would refuse its files."""
    main = configuration.files[0].path
    flags = ["--config", str(main)] if main.exists() else []
    result = programs.run(_program() or "containerd", *flags, "config", "dump")
    if not result.ok:
        return programs.last_lines(result.why, 1)
    why = configuration.why_cri_would_not_load()
    return f"{main}: {why}" if why else None
