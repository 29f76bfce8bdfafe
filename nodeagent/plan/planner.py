"""The plan: every decision, and the steps that carry them out."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from nodeagent.config.schema import Config
from nodeagent.errors import Cause, Failure
from nodeagent.facts import Facts
from nodeagent.plan import graph, tables
from nodeagent.plan.choice import DriverChoice, FabricChoice, choose_driver, choose_fabric
from nodeagent.plan.hardware import Hardware, asks_imds, settled_without_imds, survey
from nodeagent.plan.software import Software
from nodeagent.plan.sources import with_source
from nodeagent.steps import HostStep
from nodeagent.steps.grid import RunfileInstalled
from nodeagent.steps.plugins import DEVICE_PLUGIN, DRA_DRIVER
from nodeagent.steps.sysexts import SysextsMerged

Allocator = Literal["device-plugin", "dra", "none"]


@dataclass(frozen=True, kw_only=True)
class Plan:
    facts: Facts
    hardware: Hardware
    driver: DriverChoice
    fabric: FabricChoice
    allocator: Allocator
    allocator_reason: str
    warnings: tuple[str, ...]
    steps: tuple[HostStep, ...]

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
    unsupported = {
        "gds.enabled": config.gds.enabled,
        "gdrcopy.enabled": config.gdrcopy.enabled,
        "driver.rdma.enabled": config.driver.rdma.enabled,
        "dcgm.enabled": config.dcgm.enabled,
        "draDriver.computeDomains.enabled": config.dra_driver.compute_domains.enabled,
    }
    if asked := [key for key, on in unsupported.items() if on]:
        raise Failure(Cause.INVALID_CONFIGURATION, f"this release does not support {', '.join(asked)}")


def _allocator(config: Config) -> tuple[Allocator, str]:
    if config.dra_driver.gpus.enabled:
        return "dra", "draDriver.gpus.enabled says so"
    if config.device_plugin.enabled is not None:
        return "device-plugin" if config.device_plugin.enabled else "none", "devicePlugin.enabled says so"
    return "device-plugin", "it is the default"


def size_steps(config: Config, facts: Facts) -> tuple[HostStep, ...]:
    return (graph.size_step(config, facts),) if asks_imds(config, facts) else ()


def needs_size(config: Config, facts: Facts) -> bool:
    """Whether nothing can be decided until IMDS answers. Until then the work is `size_steps` alone."""
    return asks_imds(config, facts) and not facts.size_is_current and not settled_without_imds(config, facts)


def bake_steps(plan: Plan) -> list[HostStep]:
    """Those that need no GPU. A sysext or a runfile is only cached, because it goes by the running kernel."""
    steps = [
        step for step in plan.steps if step.id.startswith(("nouveau", "baked-", "driver-", "allocator-"))
    ]
    return [
        replace(s, cache_only=True) if isinstance(s, SysextsMerged | RunfileInstalled) else s for s in steps
    ]


def plan(config: Config, facts: Facts) -> Plan:
    """Raises `Failure` for what cannot work, before anything is touched."""
    refuse_unworkable(config)
    hardware = survey(config, facts)
    driver = with_source(config, facts, hardware.kinds, choose_driver(config, facts, hardware))
    fabric = choose_fabric(config, facts, hardware)
    allocator, allocator_reason = _allocator(config)
    if not hardware.kinds:
        allocator, allocator_reason = "none", "there is no NVIDIA GPU"

    reserved = [f"{gpu.address} is bound to {gpu.driver}" for gpu in facts.gpus or () if gpu.reserved]
    if reserved and not hardware.usable:
        raise Failure(Cause.GPU_CLAIMED, "; ".join(reserved))

    warnings = [*driver.warnings, *fabric.warnings, *(f"{text}, and is left alone" for text in reserved)]
    if hardware.family and hardware.family.device and facts.gpus:
        sold = tables.gpu(config, int(hardware.family.device, 16)).name
        if sold != hardware.model:
            warnings.append(f"{hardware.sku} should have {sold} GPUs, but these are {hardware.model}")

    steps = size_steps(config, facts)
    if hardware.kinds:
        plugin = {"device-plugin": DEVICE_PLUGIN, "dra": DRA_DRIVER}.get(allocator)
        software = Software(config, facts, hardware, driver, fabric.enabled, plugin)
        installs = software.driver_steps("nouveau")
        steps += graph.driver_steps(config, hardware, driver, fabric.enabled, plugin, steps, installs)
        steps += graph.allocator_steps(
            config, hardware, plugin, steps, software.allocator_steps(installs[-1].id)
        )
        steps += software.next_kernel_steps("cuda")
    return Plan(
        facts=facts,
        hardware=hardware,
        driver=driver,
        fabric=fabric,
        allocator=allocator,
        allocator_reason=allocator_reason,
        warnings=tuple(warnings),
        steps=steps,
    )
