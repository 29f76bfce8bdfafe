"""Takes back a unit that the agent ran for a feature that is now off."""

from dataclasses import dataclass

from nodeagent.allocators import exclusive
from nodeagent.config.schema import Kubelet as KubeletSettings
from nodeagent.engine.step import Drifted, Fine, Verdict, Waiting, held
from nodeagent.features.contract import Feature, Part
from nodeagent.kube import kubelet
from nodeagent.kube.plugins import Plugin
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.status import Milestone
from nodeagent.nvidia.decisions import Decisions
from nodeagent.nvidia.driver.users import GpuUnit
from nodeagent.nvidia.host import Host, HostStep
from nodeagent.system import files
from nodeagent.system.stored import state
from nodeagent.system.units import systemd


def held_by_jobs(unit: str, fate: str) -> Waiting | None:
    """The refusal to disturb a unit that serves jobs, while it runs and pods have GPUs."""
    running = kubelet.find() if systemd.unit(unit).active else None
    pods = running.pods_with_gpus() if running else []
    if not pods:
        return None
    why = f"{unit} {fate} while GPUs are held by {', '.join(pods[:8])}"
    return held(Failure(Cause.GPUS_BUSY, why, severity="pending"))


@dataclass(frozen=True, kw_only=True)
class Withdrawn(HostStep):
    summary: str = "no longer wanted"
    milestone: Milestone = "none"
    unit: GpuUnit
    plugin: Plugin | None  # Set where the unit is a kubelet plugin.
    kubelet: KubeletSettings

    cause = Cause.UNIT_START_FAILED

    def _ours(self) -> list[str]:
        """The unit's name in each machine where the agent, and not the site, runs it. The drop-in tells."""
        names = (machine.unit(self.unit.name) for machine in kubelet.places())
        return [name for name in names if systemd.drop_in(name).exists()]

    def _refusal(self) -> Waiting | None:
        if self.plugin and (running := kubelet.find()):
            return exclusive.refusal(running, self.plugin)
        return held_by_jobs(self.unit.name, "is not stopped") if self.unit.serves_jobs else None

    def check(self, host: Host) -> Verdict:
        if not self._ours():
            return Fine(f"{self.unit.name} is off")
        return self._refusal() or Drifted(f"stopping {self.unit.name}")

    def apply(self, host: Host) -> None:
        if self.plugin and (running := kubelet.find()):
            exclusive.withdraw(running, self.plugin, self.kubelet)
        for name in self._ours():
            systemd.stop(name, self.cause)
            if self.unit.may_be_masked and name == self.unit.name:
                systemd.set_masked(name, False)
            state.mark_finished(name)
            drop_in = systemd.drop_in(name)
            drop_in.unlink()
            files.remove_if_empty(drop_in.parent)


def withdrawals(decisions: Decisions, feature: Feature, part: Part) -> list[HostStep]:
    """A step for each of the feature's units that the agent has run here, and that is not wanted now."""
    units: dict[GpuUnit, Plugin | None] = dict.fromkeys(feature.gpu_units)
    units |= {GpuUnit(plugin.unit): plugin for plugin in feature.plugins}
    return [
        Withdrawn(
            id=f"{unit.name.removesuffix('.service')}-off",
            unit=unit,
            plugin=plugin,
            kubelet=decisions.config.kubelet,
        )
        for unit, plugin in units.items()
        if unit.name in decisions.facts.units_by_agent and unit.name not in part.units
    ]
