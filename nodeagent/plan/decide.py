"""Gathers the decisions from which every subject builds its steps."""

from nodeagent.azure import sizes
from nodeagent.azure.registry_identity import ManagedIdentity
from nodeagent.config.schema import Config
from nodeagent.kube.plugins import Plugin
from nodeagent.model.facts import Facts
from nodeagent.nvidia import cards
from nodeagent.nvidia.decisions import Decisions
from nodeagent.nvidia.driver import sources
from nodeagent.nvidia.driver.choice import DriverChoice, choose_driver, choose_fabric
from nodeagent.nvidia.hardware import Hardware
from nodeagent.plan import features
from nodeagent.system.web import oci


def hardware(config: Config, facts: Facts) -> Hardware:
    """The GPUs to plan for, from the PCI bus and the VM's size."""
    sku = config.sku or facts.size
    family, expected_gpus = sizes.size(config, sku) if sku else (None, None)
    return cards.survey(config, facts, family, expected_gpus)


def driver(config: Config, facts: Facts, hardware: Hardware) -> DriverChoice:
    """Which driver, and where it comes from. Raises Failure where there can be none."""
    return sources.with_source(config, facts, hardware.kinds, choose_driver(config, facts, hardware))


def decisions(
    config: Config, facts: Facts, hardware: Hardware, driver: DriverChoice, plugin: Plugin | None
) -> Decisions:
    return Decisions(
        config=config,
        facts=facts,
        hardware=hardware,
        driver=driver,
        has_fabric_manager=choose_fabric(config, facts, hardware).enabled,
        plugin=plugin,
        users=features.DRIVER_USERS,
        companions=features.COMPANIONS,
        access=oci.Access(config.sources.registries, ManagedIdentity(config.imds.endpoint)),
    )
