"""AKS Flex Node's machine, which gets the GPUs and the libraries that the host has when it starts.

With early releases of Flex Node, it keeps those that the host had when the machine was built.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from nodeagent.allocators.pod_devices import PodDevice
from nodeagent.engine.step import Fine, Verdict, Waiting, held
from nodeagent.kube import kubelet
from nodeagent.kube.distributions import flex
from nodeagent.kube.distributions.flex import has_start_hooks, has_toolkit, lost_binds, mismatch_failure
from nodeagent.kube.plugins import Plugin
from nodeagent.model import paths
from nodeagent.model.errors import Cause
from nodeagent.model.events import HARDWARE
from nodeagent.model.status import Milestone
from nodeagent.nvidia.driver import driverfiles
from nodeagent.nvidia.host import Host, HostStep
from nodeagent.system import device_nodes, files, programs
from nodeagent.system.units import systemd
from nodeagent.system.units.machines import Machine


def stale(machine: Machine, plugin: Plugin) -> dict[Path, str]:
    """The copies of the host's programs that the machine lacks, or has from before they changed."""
    if not machine.name:
        return {}
    needs = {paths.PROGRAMS / plugin.program: plugin.program}
    if plugin.driver:
        # A DRA plugin exits without nvidia-smi, and looks here first.
        needs[Path("/opt/bin/nvidia-smi")] = "nvidia-smi"
    copies = {}
    for path, name in needs.items():
        target = machine.file(path)
        source = programs.find(name)
        if not (source and os.path.exists(source)):
            continue
        is_current = target.exists() and target.stat().st_mtime_ns == os.stat(source).st_mtime_ns
        if not is_current:
            copies[target] = source
    return copies


def copy(copies: dict[Path, str]) -> None:
    """Make the copies that `stale` lists. Each keeps its source's time, by which `stale` compares them."""
    for path, source in copies.items():
        original = os.stat(source)
        files.write(path, Path(source).read_bytes(), original.st_mode & 0o777)
        os.utime(path, ns=(original.st_atime_ns, original.st_mtime_ns))


def _defect(machine: Machine, version: str | None) -> str | None:
    """What the machine lacks for the loaded driver `version`, as the rest of a sentence about it."""
    began = "was started" if has_start_hooks(machine) else "was built"
    nodes = [path for path in device_nodes.expected() if not path.endswith(("modeset", "tools"))]
    if absent := [path for path in nodes if not machine.seen(path).exists()]:
        if "/dev/nvidiactl" in absent:
            return f"{began} without the GPUs"
        return f"{began} without {len(absent)} device nodes, such as {absent[0]}"
    if not has_start_hooks(machine) and (gone := lost_binds(machine)):
        return f"binds {gone[0]}, which is gone, so it would not start again"
    # After an upgrade, the machine's links to the host's libraries follow or dangle. Its CDI file stays.
    library = driverfiles.find_driver(machine.view, None).library
    spec = files.read(machine.file("/etc/cdi/nvidia.yaml")) or ""
    versions = {library, *re.findall(r"libcuda\.so\.([0-9]+\.[0-9.]*[0-9])", spec)}
    if others := [each for each in versions if each and each != version]:
        return f"{began} with driver {min(others)}, and {version} is loaded"
    return None if library else "has no NVIDIA libraries"


@dataclass(frozen=True, kw_only=True)
class MachineFits(HostStep):
    id: str = "machine"
    summary: str = "Flex Node's machine"
    milestone: Milestone = "ready"
    pod_devices: tuple[PodDevice, ...] = ()
    cause = Cause.MACHINE_OUTDATED
    watches = (HARDWARE, *flex.UNITS)
    interval = 60

    def check(self, host: Host) -> Verdict:
        if not (running := kubelet.find()):
            return Waiting("waiting for kubelet")
        if not running.machine.name:
            return Fine("kubelet runs on the host")
        machine = running.machine
        if has_start_hooks(machine) and not has_toolkit(machine):
            why = f"the machine {machine.name} was built without the GPUs, and would not start again"
            return held(mismatch_failure(machine, why))
        # kubelet may come up before the hook does. The hook then stops it, and links the libraries.
        if systemd.unit(machine.host_unit).state == "activating":
            return Waiting(f"waiting for Flex Node to finish starting {machine.name}", poll=0.2)
        loaded = driverfiles.find_driver().loaded
        if defect := _defect(machine, loaded.version if loaded else None):
            return held(mismatch_failure(machine, f"the machine {machine.name} {defect}"))
        if lacking := [device for device in self.pod_devices if not device.is_passed_in(machine)]:
            why = f"the pods of {machine.name} get no {lacking[0].title}"
            if not has_start_hooks(machine):
                why += ", and this release of Flex Node may bind none"
            return held(mismatch_failure(machine, why, "warning"), poll=self.interval)
        return Fine(f"{machine.name} has the GPUs and the loaded driver's libraries")
