"""The contract of a step that brings the driver: from packages, sysexts or a runfile, or by adopting it."""

from dataclasses import dataclass

from nodeagent.config.schema import Runfile
from nodeagent.model.facts import Release
from nodeagent.nvidia.host import HostStep


@dataclass(frozen=True, kw_only=True)
class Staging:
    """What to download ahead of a change of driver."""

    target: Release  # Its driver may be a branch.
    old: Release
    old_runfile: Runfile | None
    keep_old: bool  # Whether the installed driver is to be kept too, as the way back.


@dataclass(frozen=True, kw_only=True)
class DriverSource(HostStep):
    role = "install"

    def stage(self, staging: Staging) -> Release | None:
        """Download the new driver and change nothing that serves. None where this step brings no driver."""
        return None

    def for_image(self) -> HostStep:
        return self
