"""AKS Flex Node, which runs kubelet in an nspawn machine with a systemd and a containerd of its own."""

import os
import re
from pathlib import Path

from nodeagent.model.errors import Cause, Failure, Severity
from nodeagent.system import files
from nodeagent.system.units import systemd, unit_files
from nodeagent.system.units.machines import Machine

FLEX_NAMES = ("kube1", "kube2")
UNITS = tuple(f"systemd-nspawn@{name}.service" for name in FLEX_NAMES)
# Early releases installed the program on PATH.
_FLEX_PROGRAMS = (
    "opt/unbounded/agent/bin/aks-flex-node",
    "usr/local/bin/aks-flex-node",
    "usr/bin/aks-flex-node",
)


def running() -> list[Machine]:
    return [machine for machine in map(Machine, FLEX_NAMES) if machine.leader]


def is_flex_host(root: Path) -> bool:
    """Whether the host has a machine of Flex Node's, or else its program and no kubelet that could start."""

    def has(*paths: str) -> bool:
        return any(files.inside(root, path).exists() for path in paths)

    if has(*(f"etc/systemd/nspawn/{name}.nspawn" for name in FLEX_NAMES)):
        return True
    return has(*_FLEX_PROGRAMS) and not unit_files.can_start(root, "kubelet.service")


def has_start_hooks(machine: Machine) -> bool:
    """Whether Flex Node finds the devices and libraries anew each time that the machine starts."""
    return unit_files.can_start(files.ROOT, f"unbounded-agent-regenerate-config@{machine.name}.service")


def has_toolkit(machine: Machine) -> bool:
    """Whether the machine has NVIDIA's container toolkit.

    Flex Node takes its image with the toolkit only if the host has a GPU's device node at the time.
    """
    return machine.file("/usr/bin/nvidia-ctk").exists()


def mismatch_failure(machine: Machine, why: str, severity: Severity = "error") -> Failure:
    """The failure of a machine that does not fit the host (error 246).

    Its cause is the one whose remedy works for this machine: a restart, or a rebuild.
    """
    if has_start_hooks(machine) and has_toolkit(machine):
        return Failure(Cause.MACHINE_NEEDS_RESTART, why, severity=severity)
    return Failure(Cause.MACHINE_OUTDATED, why, severity=severity)


def start_failure(unit: str) -> Failure:
    """Why the unit of kubelet, or of the machine that kubelet lives in, has failed."""
    why = systemd.exit_summary(unit)
    machine = next((each for each in map(Machine, FLEX_NAMES) if each.host_unit == unit), None)
    if machine and has_start_hooks(machine) and not has_toolkit(machine):
        why = f"the machine {machine.name} cannot start, because it was built without the GPUs: {why}"
        return Failure(Cause.MACHINE_OUTDATED, why)
    if machine and not has_start_hooks(machine) and lost_binds(machine):
        return Failure(Cause.MACHINE_OUTDATED, why)
    return Failure(Cause.KUBELET_DOWN, why)


def lost_binds(machine: Machine) -> list[str]:
    """The device nodes that the machine's settings name and the host no longer has."""
    settings = files.read(f"/etc/systemd/nspawn/{machine.name}.nspawn") or ""
    bound = re.findall(r"^Bind=(/dev/nvidia\S*)", settings, re.M)
    return [path for path in bound if not os.path.exists(path)]
