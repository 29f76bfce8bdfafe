"""The plan: every decision, and the steps that carry them out."""

from dataclasses import dataclass
from typing import Any, Literal

from nodeagent.config.schema import Config
from nodeagent.errors import Cause, Failure
from nodeagent.facts import Facts
from nodeagent.plan import graph, tables
from nodeagent.plan.choice import DriverChoice, FabricChoice, choose_driver, choose_fabric
from nodeagent.plan.hardware import Hardware, asks_imds, settled_without_imds, survey
from nodeagent.steps import HostStep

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
            f"{driver.flavor} driver, because {driver.reason}",
            f"version {driver.version}, because {driver.version_reason}",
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
        f"driver.source {config.driver.source}": config.driver.source in ("sysext", "runfile"),
    }
    if asked := [key for key, on in unsupported.items() if on]:
        raise Failure(Cause.INVALID_CONFIGURATION, f"this release does not support {', '.join(asked)}")


def _allocator(config: Config, facts: Facts) -> tuple[Allocator, str]:
    system = tables.system(facts)
    if config.dra_driver.gpus.enabled:
        return "dra", "draDriver.gpus.enabled says so"
    if config.device_plugin.enabled is not None:
        return "device-plugin" if config.device_plugin.enabled else "none", "devicePlugin.enabled says so"
    if not system.allocator_packages:
        return "none", f"nodeagent has no plugin package for {system.title}"
    return "device-plugin", "it is the default"


def size_steps(config: Config, facts: Facts) -> tuple[HostStep, ...]:
    return (graph.size_step(config, facts),) if asks_imds(config, facts) else ()


def needs_size(config: Config, facts: Facts) -> bool:
    """Whether nothing can be decided until IMDS answers. Until then the work is `size_steps` alone."""
    return asks_imds(config, facts) and not facts.size_is_current and not settled_without_imds(config, facts)


def plan(config: Config, facts: Facts) -> Plan:
    """Raises `Failure` for what cannot work, before anything is touched."""
    refuse_unworkable(config)
    hardware = survey(config, facts)
    driver = choose_driver(config, facts, hardware)
    fabric = choose_fabric(config, facts, hardware)
    allocator, allocator_reason = _allocator(config, facts)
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
        steps += graph.driver_steps(config, facts, hardware, driver, fabric.enabled, allocator, steps)
        steps += graph.allocator_steps(config, facts, hardware, allocator, steps)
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
