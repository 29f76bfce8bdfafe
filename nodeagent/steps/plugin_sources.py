"""The allocator's program: from its package, or where the OS has none, from NVIDIA's container image."""

from dataclasses import dataclass

from nodeagent import paths
from nodeagent.engine.step import Drifted, Fine, Verdict
from nodeagent.errors import Cause, Failure
from nodeagent.host import disk, files, images, oci, programs, state, systemd
from nodeagent.host.packages.contract import Manager, Request
from nodeagent.steps import Host, HostStep
from nodeagent.steps.plugins import Plugin
from nodeagent.steps.transactions import Want, unavailable, vetted

_UNIT = """\
# Written by nodeagent, which took the program from {image}
[Unit]
Description=NVIDIA {title} for Kubernetes

[Service]
ExecStart={program}

[Install]
WantedBy=multi-user.target
"""


@dataclass(frozen=True, kw_only=True)
class AllocatorPackage(HostStep):
    plugin: Plugin
    manager: Manager
    cause = Cause.PACKAGE_INSTALL_FAILED

    def missing(self) -> list[str]:
        name = self.plugin.package
        return [name] * Want(name, (self.plugin.program,)).is_missing(self.manager.installed())

    def check(self, host: Host) -> Verdict:
        name = self.plugin.package
        return Drifted(f"installing {name}") if self.missing() else Fine(f"{name} is installed")

    def apply(self, host: Host) -> None:
        name, manager = self.plugin.package, self.manager
        with manager.session():
            disk.require(disk.COMPANIONS)
            index = manager.update()
            if not (versions := manager.offered(name, "own")):
                raise unavailable(manager, index, self.cause, [name])
            vetted(manager, request := Request(exact={name: versions[0]}))
            manager.carry_out(request)
        # At boot it would start before the driver works.
        systemd.set_enabled(self.plugin.unit, False)


@dataclass(frozen=True, kw_only=True)
class AllocatorImage(HostStep):
    plugin: Plugin
    image: str
    named: bool  # A default that a later release changes replaces no plugin that works.
    offline: bool
    access: oci.Access
    cause = Cause.DOWNLOAD_FAILED

    def _unit(self) -> str:
        return _UNIT.format(
            image=self.image, title=self.plugin.title, program=paths.PROGRAMS / self.plugin.program
        )

    def check(self, host: Host) -> Verdict:
        program, unit = programs.find(self.plugin.program), files.read(paths.UNITS / self.plugin.unit)
        if program and not program.startswith(str(paths.PROGRAMS)) and systemd.unit(self.plugin.unit).exists:
            return Fine(f"{program} is installed")
        if (
            (paths.PROGRAMS / self.plugin.program).exists()
            and unit
            and (unit == self._unit() or not self.named)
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
        program = self.plugin.program
        images.extract(self.image, f"/usr/bin/{program}", paths.PROGRAMS / program, self.access)
        state.owe(self.plugin.unit)
        files.write(paths.UNITS / self.plugin.unit, self._unit())
