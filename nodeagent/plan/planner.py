"""The plan: every decision, and the steps that carry them out."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from nodeagent.allocators.injection.strategy import Wishes
from nodeagent.allocators.withhold import Healthy
from nodeagent.azure import aks
from nodeagent.azure.aks import AksMarker
from nodeagent.azure.size_lookup import asks_imds
from nodeagent.config.schema import Config, Mig
from nodeagent.features.dcgm.services import Monitors
from nodeagent.features.mig import layouts, rules
from nodeagent.features.mig.agentbaker import AgentBakerMigOff
from nodeagent.health.nvml_watch import NvmlWatched
from nodeagent.health.xid_sources import NvmlEventsHeard
from nodeagent.kube.plugins import DEVICE_PLUGIN, DRA_DRIVER
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.facts import Facts
from nodeagent.nvidia import gpu_table
from nodeagent.nvidia.cards import survey
from nodeagent.nvidia.driver.choice import DriverChoice, FabricChoice, choose_driver, choose_fabric
from nodeagent.nvidia.driver.os_installer import OsInstallerDone
from nodeagent.nvidia.driver.runfile import RunfileInstalled
from nodeagent.nvidia.driver.software import Software
from nodeagent.nvidia.driver.sources import with_source
from nodeagent.nvidia.driver.sysexts import SysextsMerged
from nodeagent.nvidia.handover import DaemonsOutlastAgent
from nodeagent.nvidia.hardware import Hardware
from nodeagent.nvidia.host import HostStep
from nodeagent.plan import changes, graph, inputs

Allocator = Literal["device-plugin", "dra", "none"]
_PLUGINS = {"device-plugin": DEVICE_PLUGIN, "dra": DRA_DRIVER}


@dataclass(frozen=True, kw_only=True)
class Plan:
    config: Config  # With what the tags and Flex Node change in it.
    facts: Facts
    hardware: Hardware
    driver: DriverChoice
    fabric: FabricChoice
    allocator: Allocator
    allocator_reason: str
    warnings: tuple[str, ...]
    steps: tuple[HostStep, ...]

    @property
    def managed_by_aks(self) -> bool:
        return aks.is_managed_by_aks(self.config)

    @property
    def wishes(self) -> Wishes:
        return graph.wishes_of(self.config, _PLUGINS.get(self.allocator))

    def _features(self) -> list[str]:
        config, slicing = self.config, self.config.device_plugin.time_slicing
        slices = [" + ".join(names) for rule in config.mig.rules if (names := layouts.names_of(rule))]
        features = {
            f"MIG ({', '.join(slices)})": slices,
            f"time-slicing ({slicing.replicas} replicas)": slicing.replicas > 1 and self.allocator != "none",
            "compute domains": config.dra_driver.compute_domains.enabled,
            "IMEX on the host": config.imex.enabled,
            "GDRCopy": config.gdrcopy.enabled,
            "GPUDirect Storage": config.gds.enabled,
            "GPUDirect RDMA": config.driver.rdma.enabled,
            "DCGM": config.dcgm.enabled,
            "AKS Flex Node": config.kubelet.flex_node,
        }
        return [name for name, on in features.items() if on and self.hardware.kinds]

    def story(self) -> list[str]:
        hardware, driver = self.hardware, self.driver
        gpus = f"{hardware.count or '?'} × {hardware.model or 'NVIDIA GPU'}" if hardware.kinds else None
        unsized = "an unknown machine" if self.facts.gpus is None else "not an Azure VM"
        machine = hardware.sku or ("an Azure VM of unknown size" if self.facts.azure else unsized)
        headline = " · ".join(filter(None, (machine, gpus, self.facts.system.title)))
        if not hardware.kinds:
            return [headline, f"nothing to do, because {driver.reason}"]
        return [
            headline,
            f"{driver.flavor} driver{_SOURCE_TITLES.get(driver.source, '')}, because {driver.reason}",
            f"version {driver.version or 'not fixed'}, because {driver.version_reason}",
            f"{'' if self.fabric.enabled else 'no '}fabric manager, because {self.fabric.reason}",
            f"{_ALLOCATOR_TITLES[self.allocator]}, because {self.allocator_reason}",
            *([f"with {', '.join(features)}"] if (features := self._features()) else []),
        ]

    def document(self) -> dict[str, Any]:
        driver = self.driver
        return {
            "sku": self.hardware.sku,
            "tagNames": sorted(self.facts.tags),  # The values may be secrets.
            "os": self.facts.system.name,
            "gpus": {"count": self.hardware.count, "model": self.hardware.model},
            "driver": {
                "flavor": driver.flavor,
                "kernelModuleType": driver.module,
                "source": driver.source,
                "version": driver.version,
                "reason": driver.reason,
                "versionReason": driver.version_reason,
            },
            "fabricManager": {"enabled": self.fabric.enabled, "reason": self.fabric.reason},
            "allocator": self.allocator,
            "allocatorReason": self.allocator_reason,
            "features": self._features(),
            "warnings": list(self.warnings),
            "steps": [
                {
                    "id": step.id,
                    "after": list(step.after),
                    "summary": step.summary,
                    "milestone": step.milestone,
                }
                for step in self.steps
            ],
        }


_SOURCE_TITLES = {"sysext": " as a sysext", "runfile": " from a runfile"}
_ALLOCATOR_TITLES = {"device-plugin": "device plugin", "dra": "DRA driver", "none": "no allocator"}


def refuse_unworkable(config: Config) -> None:
    """What no machine could carry out."""
    if config.device_plugin.enabled and config.dra_driver.gpus.enabled:
        why = "devicePlugin.enabled and draDriver.gpus.enabled are both true; each would hand out every GPU"
        raise Failure(Cause.BOTH_ALLOCATORS, why)


def _allocator(config: Config) -> tuple[Allocator, str]:
    if config.dra_driver.gpus.enabled:
        return "dra", "draDriver.gpus.enabled says so"
    if config.device_plugin.enabled is not None:
        return "device-plugin" if config.device_plugin.enabled else "none", "devicePlugin.enabled says so"
    return "device-plugin", "it is the default"


def size_steps(config: Config, facts: Facts) -> tuple[HostStep, ...]:
    return (graph.size_step(config, facts),) if asks_imds(config, facts) else ()


def watch_steps(config: Config, gpus: int) -> tuple[HostStep, ...]:
    """The steps that the daemon runs even with no plan."""
    health = Healthy(
        id="health",
        summary="GPU health",
        milestone="ready",
        settings=config.health,
        cluster=config.kubelet,
        expected_gpus=config.expected_gpus,
    )
    return health, NvmlWatched(nvml_seconds=graph.nvml_seconds_for(config, gpus))


def _handover_steps(
    config: Config, facts: Facts, driver: DriverChoice, allocator: Allocator
) -> tuple[HostStep, ...]:
    """The steps that come before all others, where the host has its own means of setting the GPUs up."""
    steps: list[HostStep] = []
    if facts.os_installers:
        steps.append(
            OsInstallerDone(
                units=facts.os_installers,
                planned_for=facts.driver.usable,
                agent_installs=driver.source != "preinstalled",
                is_installed=driver.found or driver.stopgap,
            )
        )
    agent_partitions = config.mig.has_layout or facts.mig_by_agent
    if agent_partitions or config.mig != Mig():
        steps.append(AgentBakerMigOff(layout=agent_partitions, strategy=allocator == "device-plugin"))
    return tuple(steps)


def bake_steps(plan: Plan) -> list[HostStep]:
    """Those that need no GPU. A sysext or a runfile is only cached, because it goes by the running kernel."""
    ids = ("nouveau", "baked-", "driver-", "allocator-", "imex-", "extra-packages", "compute-domains-")
    steps = [step for step in plan.steps if step.id.startswith(ids)]
    steps += [step.packages for step in plan.steps if isinstance(step, Monitors) and step.packages.manager]
    if plan.driver.source == "runfile":  # These are built against the driver, which is not installed yet.
        steps = [step for step in steps if step.id not in ("imex-package", "extra-packages")]
    return [
        replace(s, cache_only=True) if isinstance(s, SysextsMerged | RunfileInstalled) else s for s in steps
    ]


def plan(config: Config, facts: Facts) -> Plan:
    """Raises `Failure` for what cannot work, before anything is touched."""
    refuse_unworkable(config)
    facts = replace(facts, upgrade=inputs.upgrade_in_force(config, facts))
    configured_version = config.driver.version
    hardware = survey(config, facts)
    doubtful_mig: list[str] = []
    if why := aks.hands_off(config, facts):
        hardware, driver = replace(hardware, kinds=()), DriverChoice(flavor="none", reason=why)
    else:
        if hardware.kinds:
            inputs.refuse_gke(facts)
        config = inputs.effective(config, facts)
        driver = choose_driver(config, facts, hardware)
        driver = with_source(config, facts, hardware.kinds, driver)
        doubtful_mig = rules.check(config, hardware)
        if facts.upgrade and facts.upgrade.decides_version and hardware.kinds:
            kept = (
                "an upgrade keeps the module that it found"
                if "kernelModuleType" in driver.reason
                else driver.reason
            )
            driver = replace(driver, reason=kept, version_reason=changes.version_reason(facts.upgrade))
    if config.gds.enabled and driver.module == "proprietary":
        why = f"GPUDirect Storage needs the open module, and this is the proprietary one: {driver.reason}"
        raise Failure(Cause.IMPOSSIBLE_DRIVER, f"{why}; turn gds off, or set driver.flavor to open")
    fabric = choose_fabric(config, facts, hardware)
    allocator, allocator_reason = _allocator(config)
    if not hardware.kinds:
        allocator, allocator_reason = "none", aks.hands_off(config, facts) or "there is no NVIDIA GPU"

    reserved = [f"{gpu.address} is bound to {gpu.driver}" for gpu in facts.gpus or () if gpu.reserved]
    if reserved and hardware.kinds and not hardware.usable:
        raise Failure(Cause.GPU_CLAIMED, "; ".join(reserved))

    warnings = [*driver.warnings, *fabric.warnings, *(f"{text}, and is left alone" for text in reserved)]
    warnings += doubtful_mig
    if hardware.family and hardware.family.device and facts.gpus and hardware.kinds:
        sold = gpu_table.gpu(config, int(hardware.family.device, 16)).name
        if sold != hardware.model:
            warnings.append(f"{hardware.sku} should have {sold} GPUs, but these are {hardware.model}")

    if facts.gke_node and hardware.kinds:
        warnings.append(f"{inputs.GKE_INSTALLS}; remove nodeagent from this node")

    if config.kubelet.flex_node and config.dra_driver.compute_domains.enabled:
        warnings.append("the agent does not run the compute-domain plugin in Flex Node's machine")

    steps = size_steps(config, facts)
    if hardware.kinds:
        plugin = _PLUGINS.get(allocator)
        now = changes.present(configured_version, config, facts, hardware, driver)
        software = Software(now.config, facts, hardware, now.driver, fabric.enabled, plugin)
        steps += _handover_steps(config, facts, now.driver, allocator)
        installs = software.driver_steps("nouveau")
        steps += graph.driver_steps(
            config, facts, hardware, now.driver, fabric.enabled, plugin, steps, installs
        )
        steps += graph.extra_steps(config, software, installs[-1].id)
        steps += graph.imex_steps(config, software, installs[-1].id)
        if config.aks.enabled:
            managed = aks.is_managed_by_aks(config)
            steps += (AksMarker(id="aks-marker", summary="AKS's marker", after=("gpus",), managed=managed),)
        steps += graph.kubernetes_steps(config, facts, hardware, plugin, steps, software)
        # After the plugin's package, so that they do not take the package manager from it.
        steps += software.dcgm_steps(("cuda", "allocator-package") if plugin else ("cuda",))
        steps += (
            NvmlEventsHeard(
                id="xid-sources",
                summary="Xid sources",
                after=("cuda",),
                milestone="none",
                settings=config.health,
            ),
        )
        if driver.source != "preinstalled":
            licence = driver.flavor == "grid"
            steps += (DaemonsOutlastAgent(after=("cuda",), fabric_manager=fabric.enabled, licence=licence),)
        # First, so that a fault is the error that the status gives, and not one of its consequences.
        steps = (*watch_steps(config, hardware.usable), *steps)
        steps += software.next_kernel_steps("cuda") + graph.withdrawals(config, facts) + now.steps
    return Plan(
        config=config,
        facts=facts,
        hardware=hardware,
        driver=driver,
        fabric=fabric,
        allocator=allocator,
        allocator_reason=allocator_reason,
        warnings=tuple(warnings),
        steps=steps,
    )
