"""What an upgrade, AKS's tags and Flex Node make of the configuration."""

from msgspec.structs import replace

from nodeagent.azure import aks
from nodeagent.config.schema import Config, Toolkit
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.facts import Facts, Module, Upgrade
from nodeagent.nvidia.driver import sources

GKE_INSTALLS = "this is a GKE node, where GKE installs the driver and runs the device plugin"


def refuse_gke(facts: Facts) -> None:
    """Refuse a GKE node. One that an earlier release has set up goes on serving."""
    already_set_up = facts.installed_by_agent or facts.units_by_agent
    if facts.gke_node and not already_set_up:
        raise Failure(Cause.OS_INSTALLS_DRIVER, GKE_INSTALLS)


def upgrade_in_force(config: Config, facts: Facts) -> Upgrade | None:
    """The record of the last change of driver, as far as it still holds.

    A new driver.version leaves it as mere history, but only once a swap that is under way has ended or is
    stuck. For sysexts, another release of the OS ends it altogether.
    """
    upgrade = facts.upgrade
    if not upgrade:
        return None
    if sources.sysext_repository(config, facts) and upgrade.system != facts.system.release:
        return None
    swap_goes_on = upgrade.is_under_way and not upgrade.stuck
    if upgrade.configured == config.driver.version or swap_goes_on:
        return upgrade
    return Upgrade(
        now=upgrade.now,
        previous=upgrade.previous,
        phase="done",
        configured=config.driver.version,
        overrides=False,
        system=upgrade.system,
        untagged=upgrade.untagged,
    )


def with_driver(config: Config, version: str, module: Module | None) -> Config:
    """The configuration, as if it named that version and that kind of module."""
    driver = replace(config.driver, version=version)
    if module:
        flavor = "grid" if driver.flavor == "grid" else "auto"
        driver = replace(driver, flavor=flavor, kernel_module_type=module)
    return replace(config, driver=driver)


def effective(config: Config, facts: Facts) -> Config:
    """The configuration with the changes that an upgrade, AKS's tags and Flex Node make to it."""
    upgrade = facts.upgrade
    if upgrade and upgrade.decides_version:
        settings = config.driver
        names_module = settings.kernel_module_type != "auto" or settings.flavor in ("open", "proprietary")
        # A rollback brings back the old module too, also where the failed change had named another.
        module = upgrade.module if upgrade.failure or not names_module else None
        config = with_driver(config, upgrade.now.driver, module)
    config = aks.with_tags(config, facts)
    if facts.flex_node or config.kubelet.flex_node:
        # The machine has its own toolkit and containerd, and the host's is not kubelet's.
        config = replace(config, toolkit=Toolkit(False), kubelet=replace(config.kubelet, flex_node=True))
    return config
