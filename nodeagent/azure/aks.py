"""The marker by which AKS's own node checks know that its managed GPU experience is on."""

from dataclasses import dataclass
from pathlib import Path

from nodeagent.config.schema import Config
from nodeagent.engine.step import Drifted, Fine, Verdict
from nodeagent.model.errors import Cause
from nodeagent.model.facts import SKIP_TAG, Facts
from nodeagent.nvidia.host import Host, HostStep
from nodeagent.system import files

_MARKER = Path("/opt/azure/containers/managed-gpu-experience.enabled")


@dataclass(frozen=True, kw_only=True)
class AksMarker(HostStep):
    managed: bool
    cause = Cause.FILE_ACCESS_FAILED

    def check(self, host: Host) -> Verdict:
        if _MARKER.exists() != self.managed:
            return Drifted(f"{'writing' if self.managed else 'removing'} {_MARKER}")
        return Fine(f"the managed GPU experience is {'on' if self.managed else 'off'}")

    def apply(self, host: Host) -> None:
        if self.managed:
            files.write(_MARKER, "")
        else:
            _MARKER.unlink(missing_ok=True)


def hands_off(config: Config, facts: Facts) -> str | None:
    """Why the agent is to leave this machine's GPUs alone."""
    if SKIP_TAG in facts.switched_on:
        return f"the tag {SKIP_TAG} is true"
    return None if config.aks.gpu_node else "GPU_NODE is false"


def is_managed_by_aks(config: Config) -> bool:
    return config.aks.enabled and bool(config.device_plugin.enabled or config.dra_driver.gpus.enabled)
