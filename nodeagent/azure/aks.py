"""What AKS's tags mean, and the steps that only an AKS node has."""

from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from nodeagent.azure.aks_cache import AksImageUnpacked
from nodeagent.azure.aks_driver import AksDriverInstalled
from nodeagent.config.schema import Config
from nodeagent.engine.step import Drifted, Fine, Verdict
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.facts import MANAGED_TAG, SKIP_TAG, Facts
from nodeagent.nvidia.decisions import Decisions
from nodeagent.nvidia.host import Host, HostStep
from nodeagent.nvidia.presence import GpusPresent
from nodeagent.system import files

_MARKER = Path("/opt/azure/containers/managed-gpu-experience.enabled")


@dataclass(frozen=True, kw_only=True)
class AksMarker(HostStep):
    """The file by which AKS's own node checks know that its managed GPU experience is on."""

    id: str = "aks-marker"
    summary: str = "AKS's marker"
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


def marker_steps(config: Config) -> list[HostStep]:
    if not config.aks.enabled:
        return []
    return [AksMarker(after=(GpusPresent.id,), managed=is_managed_by_aks(config))]


def why_hands_off(config: Config, facts: Facts) -> str | None:
    """Why the agent is to leave this machine's GPUs alone."""
    if SKIP_TAG in facts.switched_on:
        return f"the tag {SKIP_TAG} is true"
    return None if config.aks.gpu_node else "GPU_NODE is false"


def is_managed_by_aks(config: Config) -> bool:
    return config.aks.enabled and bool(config.device_plugin.enabled or config.dra_driver.gpus.enabled)


def with_tags(config: Config, facts: Facts) -> Config:
    """The configuration, with all that AKS's managed GPU experience has if its tag is on."""
    if not (config.aks.enabled and MANAGED_TAG in facts.switched_on):
        return config
    if config.dra_driver.gpus.enabled:
        why = f"the tag {MANAGED_TAG} asks for the device plugin, and the configuration for the DRA driver"
        raise Failure(Cause.BOTH_ALLOCATORS, why)
    return replace(
        config,
        device_plugin=replace(config.device_plugin, enabled=True),
        dcgm=replace(config.dcgm, enabled=True),
    )


def _may_use_installer(decisions: Decisions) -> bool:
    """AKS's installer builds an unsigned CUDA module that no package owns, which some settings rule out."""
    settings = decisions.config.driver
    if settings.source != "auto" or settings.build == "precompiled":
        return False
    if decisions.driver.flavor == "grid":
        return False
    return not (decisions.facts.secure_boot or decisions.facts.upgrade)


def cached_image_steps(decisions: Decisions) -> list[HostStep]:
    """The steps that take software from the aks-gpu image in AKS's Ubuntu images."""
    config, driver = decisions.config, decisions.driver
    if not (config.aks.enabled and decisions.system.family == "ubuntu"):
        return []
    is_adopted = driver.source == "preinstalled" and driver.found
    steps: list[HostStep] = []
    if _may_use_installer(decisions):
        assert driver.version
        assert driver.module
        installer = AksDriverInstalled(
            users=decisions.users,
            manager=decisions.manager(),
            wanted=driver.version,
            module=driver.module,
            needed=not driver.found,
            driver_is_adopted=is_adopted,
        )
        steps.append(installer)
    unpacked = AksImageUnpacked(
        manager=decisions.manager(),
        toolkit=config.toolkit.enabled,
        fabric_manager_for=driver.version if decisions.has_fabric_manager and is_adopted else None,
        driver_is_adopted=is_adopted,
    )
    return [*steps, unpacked]
