"""A driver that the agent cannot or may not install."""

from dataclasses import dataclass

from nodeagent.engine.step import Fine, Verdict
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.events import HARDWARE
from nodeagent.model.facts import Module, satisfies
from nodeagent.nvidia.driver.contract import DriverSource
from nodeagent.nvidia.driver.driverfiles import find_driver
from nodeagent.nvidia.host import Host
from nodeagent.system import programs


@dataclass(frozen=True, kw_only=True)
class ProgramsPresent(DriverSource):
    id: str = "driver-packages"
    summary: str = "preinstalled driver"
    version: str
    module: Module
    programs: tuple[str, ...]
    cause = Cause.NO_DRIVER_FOR_OS
    watches = (HARDWARE,)

    def check(self, host: Host) -> Verdict:
        driver = find_driver()
        found = driver.usable
        has_version = found and satisfies(found.version, self.version)
        if not found or not has_version or found.kind not in (None, self.module):
            why = f"driver {self.version} with the {self.module} module is not installed: {driver}"
            raise Failure(self.cause, why)
        if missing := [name for name in self.programs if not programs.find(name)]:
            raise Failure(self.cause, f"{' and '.join(missing)} must be installed beside the driver")
        return Fine(f"driver {found.version} is adopted")

    def refuse_if_absent(self) -> None:
        self.check(Host())
