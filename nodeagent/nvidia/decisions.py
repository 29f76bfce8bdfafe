"""What the planner has decided. Each subject builds its own steps from this."""

from collections.abc import Callable
from dataclasses import dataclass

from nodeagent.config.schema import Config, PackageRule
from nodeagent.kube.plugins import Plugin
from nodeagent.model.facts import Facts
from nodeagent.nvidia.driver import systems
from nodeagent.nvidia.driver.choice import DriverChoice
from nodeagent.nvidia.driver.packages.managers import manager_for
from nodeagent.nvidia.driver.systems import Publisher, SystemRule
from nodeagent.nvidia.driver.users import DriverUsers
from nodeagent.nvidia.hardware import Hardware
from nodeagent.system.packages.contract import Manager
from nodeagent.system.web import oci

# Names a package that must exist at the driver's version, so that no driver is chosen which lacks it.
Companion = Callable[[Config, PackageRule], str | None]


def nvml_seconds_for(config: Config, gpus: int) -> int:
    """The time limit of one NVML probe. Without persistence, each GPU adds up to 3 s to every NVML start."""
    return config.timeouts.nvml_seconds or 20 + 5 * gpus


@dataclass(frozen=True, kw_only=True)
class Decisions:
    config: Config
    facts: Facts
    hardware: Hardware
    driver: DriverChoice
    has_fabric_manager: bool
    plugin: Plugin | None  # The agent's allocator.
    users: DriverUsers
    companions: tuple[Companion, ...]
    access: oci.Access

    @property
    def system(self) -> SystemRule:
        return systems.system(self.facts)

    @property
    def has_packages(self) -> bool:
        """Whether software comes from a package manager here. On an immutable OS it does not."""
        return self.system.family is not None and self.driver.source != "sysext"

    @property
    def is_swapping(self) -> bool:
        """Whether a change of driver is under way."""
        return self.facts.upgrade is not None and self.facts.upgrade.is_under_way

    @property
    def kernel(self) -> str:
        """The kernel's release. A plan for another machine has a placeholder."""
        return self.facts.kernel or "{kernel}"

    @property
    def download_seconds(self) -> int:
        return self.config.timeouts.download_seconds

    @property
    def nvml_seconds(self) -> int:
        return nvml_seconds_for(self.config, self.hardware.usable)

    def manager(self, publisher: Publisher = "nvidia") -> Manager:
        return manager_for(self.config, self.facts, publisher)

    def optional_manager(self, publisher: Publisher = "nvidia") -> Manager | None:
        """The package manager. None where the OS has no packages, and software must be there already."""
        return self.manager(publisher) if self.has_packages else None
