"""Takes back a unit that the agent ran for a feature that is now off."""

from dataclasses import dataclass

from nodeagent.allocators import exclusive
from nodeagent.config.schema import Kubelet as KubeletSettings
from nodeagent.engine.step import Drifted, Fine, Verdict
from nodeagent.features.imex import host_daemon
from nodeagent.kube import kubelet
from nodeagent.kube.distributions import flex
from nodeagent.kube.plugins import COMPUTE_DOMAINS
from nodeagent.model.errors import Cause
from nodeagent.nvidia.host import Host, HostStep
from nodeagent.system.stored import state
from nodeagent.system.units import machines, systemd


@dataclass(frozen=True, kw_only=True)
class Withdrawn(HostStep):
    unit: str
    kubelet: KubeletSettings
    cause = Cause.UNIT_START_FAILED

    def _ours(self) -> list[str]:
        """The agent's drop-in is the sign that it, and not the site, runs the unit."""
        units = (machine.unit(self.unit) for machine in (machines.HOST, *flex.running()))
        return [unit for unit in units if systemd.drop_in(unit).exists()]

    def check(self, host: Host) -> Verdict:
        if not self._ours():
            return Fine(f"{self.unit} is off")
        running = kubelet.find() if self.unit == COMPUTE_DOMAINS.unit else None
        busy = host_daemon.refusal("is not stopped") if self.unit == host_daemon.IMEX else None
        return (
            busy
            or (running and exclusive.refusal(running, COMPUTE_DOMAINS))
            or Drifted(f"stopping {self.unit}")
        )

    def apply(self, host: Host) -> None:
        if self.unit == COMPUTE_DOMAINS.unit and (running := kubelet.find()):
            exclusive.withdraw(running, COMPUTE_DOMAINS, self.kubelet)
        for unit in self._ours():
            systemd.stop(unit, self.cause)
            if unit == host_daemon.IMEX:
                systemd.set_masked(unit, False)
            state.settle(unit)
            systemd.drop_in(unit).unlink()
