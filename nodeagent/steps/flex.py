"""AKS Flex Node's machine, which is built with the GPUs and the libraries that the host has just then."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from nodeagent import paths
from nodeagent.engine.step import Fine, Verdict, Waiting, held
from nodeagent.errors import Cause, Failure
from nodeagent.host import devices, driverfiles, files, kubelet, machines, programs
from nodeagent.host.machines import Machine
from nodeagent.steps import HARDWARE, Host, HostStep
from nodeagent.steps.plugins import Plugin


def stale(machine: Machine, plugin: Plugin) -> dict[Path, str]:
    """The copies of the host's programs that the machine lacks, or has from before they changed."""
    needs = {paths.PROGRAMS / plugin.program: plugin.program}
    if plugin.driver:
        needs[Path("/opt/bin/nvidia-smi")] = "nvidia-smi"  # It exits without one, and looks here first.
    copies = {machine.file(path): programs.find(name) or "" for path, name in needs.items() if machine.name}
    return {
        copy: source
        for copy, source in copies.items()
        if os.path.exists(source)
        and not (copy.exists() and copy.stat().st_mtime_ns == os.stat(source).st_mtime_ns)
    }


def copy(copies: dict[Path, str]) -> None:
    for path, source in copies.items():
        original = os.stat(source)
        files.write(path, Path(source).read_bytes(), original.st_mode & 0o777)
        os.utime(path, ns=(original.st_atime_ns, original.st_mtime_ns))


def _defect(machine: Machine, version: str | None) -> str | None:
    nodes = [path for path in devices.expected() if not path.endswith(("modeset", "tools"))]
    if absent := [path for path in nodes if not machine.seen(path).exists()]:
        what = (
            "the GPUs" if "/dev/nvidiactl" in absent else f"{len(absent)} device nodes, such as {absent[0]}"
        )
        return f"was built without {what}"
    bound = re.findall(
        r"^Bind=(/dev/nvidia\S*)", files.read(f"/etc/systemd/nspawn/{machine.name}.nspawn") or "", re.M
    )
    if gone := [path for path in bound if not os.path.exists(path)]:
        return f"binds {gone[0]}, which is gone, so it would not start again"
    if not (library := driverfiles.find_driver(machine.view, None).library):
        return "has no NVIDIA libraries"
    # Its links lead into the host's directory, so they follow an upgrade. Its CDI file does not.
    spec = files.read(machine.file("/etc/cdi/nvidia.yaml")) or ""
    if others := {library, *re.findall(r"libcuda\.so\.([0-9]+\.[0-9.]*[0-9])", spec)} - {version}:
        return f"was built with driver {min(others)}, and {version} is loaded"
    return None


@dataclass(frozen=True, kw_only=True)
class MachineFits(HostStep):
    cause = Cause.MACHINE_OUTDATED
    watches = (HARDWARE, *machines.UNITS)
    interval = 60

    def check(self, host: Host) -> Verdict:
        if not (running := kubelet.find()):
            return Waiting("waiting for kubelet")
        if not running.machine.name:
            return Fine("kubelet runs on the host")
        loaded = driverfiles.find_driver().loaded
        if why := _defect(running.machine, loaded.version if loaded else None):
            return held(Failure(self.cause, f"the machine {running.machine.name} {why}"))
        return Fine(f"{running.machine.name} has the GPUs and the loaded driver's libraries")
