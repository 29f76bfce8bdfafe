"""One allocator to a node: two would each hand out every GPU."""

from dataclasses import dataclass
from pathlib import Path

from nodeagent.engine.step import Drifted, Fine, Verdict
from nodeagent.errors import Cause, Failure
from nodeagent.host import files, grpc, kubelet, processes, state, systemd
from nodeagent.steps import Host, HostStep
from nodeagent.steps.plugins import DRA_DRIVER, PLUGINS, Plugin


def registration_socket(root: Path) -> Path:
    return root / "plugins_registry" / f"{kubelet.DRA_DRIVER_NAME}-reg.sock"


@dataclass(frozen=True, kw_only=True)
class OneAllocator(HostStep):
    keep: Plugin | None
    cause = Cause.FOREIGN_ALLOCATOR
    watches = tuple(plugin.unit for plugin in PLUGINS)
    interval = 10

    def _unwanted(self) -> list[Plugin]:
        """With no allocator of its own, the agent withdraws only what it started."""
        others = [
            p for p in PLUGINS if p is not self.keep and (self.keep or systemd.drop_in(p.unit).exists())
        ]
        return [plugin for plugin in others if (unit := systemd.unit(plugin.unit)).running or unit.crashed]

    def _enabled(self) -> list[Plugin]:
        """At boot even the chosen one must wait for the driver and for kubelet, so the agent starts it."""
        return [plugin for plugin in PLUGINS if self.keep and systemd.is_enabled(plugin.unit)]

    def _refuse_foreign(self) -> None:
        names = files.listing(kubelet.DEVICE_PLUGINS) or []
        sockets = [kubelet.DEVICE_PLUGINS / name for name in names if name.lower().startswith("nvidia")]
        if running := kubelet.find():
            sockets.append(registration_socket(running.root))
        for socket in sockets:
            if (pid := grpc.listener(socket)) is not None and processes.unit_of(pid) not in self.watches:
                raise Failure(self.cause, f"{processes.describe(pid)} serves {socket}")

    def check(self, host: Host) -> Verdict:
        if self.keep:
            self._refuse_foreign()
        if unwanted := self._unwanted():
            return Drifted(f"{unwanted[0].unit} must stop")
        if enabled := self._enabled():
            return Drifted(f"{enabled[0].unit} must not start by itself")
        return Fine(f"only the {self.keep.title} may run" if self.keep else "the agent runs none")

    def apply(self, host: Host) -> None:
        for plugin in self._unwanted():
            dra = plugin is DRA_DRIVER
            if pods := kubelet.require().pods_with_gpus(devices=not dra, claims=dra):
                why = f"the {plugin.title} stays, because it has granted GPUs to {', '.join(pods[:8])}"
                raise Failure(Cause.GPUS_BUSY, why)
            systemd.stop(plugin.unit, self.cause)
            state.settle(plugin.unit)
        for plugin in self._enabled():
            systemd.set_enabled(plugin.unit, False)
