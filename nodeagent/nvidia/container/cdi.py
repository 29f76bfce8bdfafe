"""The CDI specification of the GPUs."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from nodeagent.engine.step import Drifted, Fine, Verdict
from nodeagent.kube import plugins
from nodeagent.kube.plugins import DRA_DRIVER
from nodeagent.model import events
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.events import HARDWARE
from nodeagent.model.gpus import Survey
from nodeagent.nvidia.container import podfiles
from nodeagent.nvidia.host import Host, HostStep
from nodeagent.system import device_nodes, files, programs
from nodeagent.system.stored import state
from nodeagent.system.units import systemd

# The file that the toolkit's own refresh unit writes. It outranks a stale copy in /etc/cdi.
SPEC = Path("/var/run/cdi/nvidia.yaml")
_REFRESH = ("nvidia-cdi-refresh.service", "nvidia-cdi-refresh.path")


def staleness(text: str, survey: Survey, numbers: Callable[[str], device_nodes.Numbers | None]) -> str | None:
    """How the specification differs from the machine."""
    import yaml

    try:
        spec = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        edits = [spec["containerEdits"], *(device["containerEdits"] for device in spec["devices"])]
        nodes = {
            str(node.get("hostPath") or node["path"]): node
            for e in edits
            for node in e.get("deviceNodes") or []
        }
        mounts = [str(mount["hostPath"]) for edit in edits for mount in edit.get("mounts") or []]
        sliced = {name for device in spec["devices"] if (name := str(device.get("name"))).startswith("MIG-")}
    except (yaml.YAMLError, LookupError, TypeError, AttributeError, ValueError):
        return "is not a CDI specification"
    if not any(path.endswith(f".so.{survey.version}") for path in mounts):
        return f"has no library of driver {survey.version}"
    for gpu in survey.gpus:
        if not gpu.mig and f"/dev/nvidia{gpu.minor}" not in nodes:
            return f"lacks the GPU {gpu.address}"
    if sliced != {name for gpu in (*survey.gpus, *survey.ignored) if gpu.mig for name in gpu.devices}:
        return "is of another MIG layout"
    for path in (*nodes, *mounts):
        if not (actual := numbers(path)):
            return f"names {path}, which does not exist"
        node = nodes.get(path, {})
        if node.get("major") and (node["major"], node.get("minor", 0)) != actual:
            return f"has the wrong numbers for {path}, which is {actual[0]}:{actual[1]}"
    return None


@dataclass(frozen=True, kw_only=True)
class CdiSpec(HostStep):
    id: str = "cdi"
    summary: str = "CDI specification"
    nvml_seconds: float
    cause = Cause.CDI_FAILED
    watches = (HARDWARE, *_REFRESH, str(SPEC), events.POD_FILES)

    def _staleness(self, host: Host) -> str | None:
        if (text := files.read(SPEC)) is None:
            return "is missing"
        return staleness(text, host.nvml.survey(self.nvml_seconds), device_nodes.numbers)

    def check(self, host: Host) -> Verdict:
        if why := self._staleness(host):
            return Drifted(f"{SPEC} {why}")
        if failed := [name for name in _REFRESH if systemd.unit(name).state == "failed"]:
            # It often fails during a change of driver. The specification is right, so pods work all the same.
            return Drifted(f"{failed[0]} has failed", repair=False, severity="warning")
        return Fine(f"{SPEC} matches the driver")

    def apply(self, host: Host) -> None:
        if self._staleness(host):
            old = podfiles.read_spec(str(SPEC))
            if old and podfiles.missing(old.mounts) and systemd.unit(DRA_DRIVER.unit).active:
                state.owe(DRA_DRIVER.unit)  # It keeps a list of its own of the files to mount.
            SPEC.parent.mkdir(parents=True, exist_ok=True)
            result = programs.run(
                "nvidia-ctk", "cdi", "generate", f"--output={SPEC}", seconds=2 * self.nvml_seconds
            )
            if not result.ok:
                # The plugins write specifications of their own, and the test container tells if pods work.
                raise Failure(self.cause, result.why, severity="warning" if plugins.serving() else "error")
        for name in _REFRESH:
            systemd.reset_failed(name)
