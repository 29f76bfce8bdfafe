"""A plugin that the OS has no package for, from NVIDIA's container image."""

from dataclasses import dataclass

from nodeagent.engine.step import Drifted, Fine, Verdict
from nodeagent.kube.plugins import Plugin
from nodeagent.model import paths
from nodeagent.model.errors import Cause, Failure
from nodeagent.nvidia.host import Host, HostStep
from nodeagent.system import disk, files, programs
from nodeagent.system.stored import state
from nodeagent.system.units import systemd
from nodeagent.system.web import images, oci


@dataclass(frozen=True, kw_only=True)
class PluginImage(HostStep):
    plugin: Plugin
    image: str
    named: bool  # A default that a later release changes replaces no plugin that works.
    offline: bool
    access: oci.Access
    cause = Cause.DOWNLOAD_FAILED

    def check(self, host: Host) -> Verdict:
        program, unit = programs.find(self.plugin.program), files.read(paths.UNITS / self.plugin.unit)
        if program and not program.startswith(str(paths.PROGRAMS)) and systemd.unit(self.plugin.unit).exists:
            return Fine(f"{program} is installed")
        if (
            all(path.exists() for path in self.plugin.taken.values())
            and unit
            and (unit == self.plugin.unit_text(self.image) or not self.named)
        ):
            return Fine(f"{self.plugin.program} is taken from its image")
        if self.offline and not self.named:
            raise Failure(
                Cause.CACHED_PACKAGE_MISSING,
                f"{self.plugin.program} is not installed, and sources.images names no image",
            )
        return Drifted(f"taking {self.plugin.program} from {self.image}")

    def apply(self, host: Host) -> None:
        disk.require({str(paths.DOWNLOADS): 300, str(paths.PROGRAMS): 100})
        images.extract(self.image, self.plugin.taken, self.access)
        state.owe(self.plugin.unit)
        files.write(paths.UNITS / self.plugin.unit, self.plugin.unit_text(self.image))
