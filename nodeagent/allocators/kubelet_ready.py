"""Waits for kubelet, which the agent never starts or restarts."""

from dataclasses import dataclass

from nodeagent.engine.step import Fine, Seen, Verdict, Waiting, held
from nodeagent.health import lookout
from nodeagent.kube import kubelet
from nodeagent.kube.distributions import flex
from nodeagent.model import events
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.status import Milestone
from nodeagent.nvidia.host import Host, HostStep
from nodeagent.system import processes
from nodeagent.system.units import systemd


@dataclass(frozen=True, kw_only=True)
class KubeletListens(HostStep):
    id: str = "kubelet"
    summary: str = "kubelet"
    milestone: Milestone = "ready"
    patience: float
    in_machine: bool
    role = "kubelet"
    checks_early = True
    cause = Cause.KUBELET_DOWN
    watches = (
        *kubelet.UNITS,
        *flex.UNITS,
        f"{kubelet.DEVICE_PLUGINS}/kubelet.sock",
        events.KUBELET_ANSWERS,
    )

    def check(self, host: Host) -> Verdict:
        if running := kubelet.find():
            if lookout.stays_silent(running.is_silent):
                why = f"{processes.describe(running.pid)} has not answered for {lookout.SILENT_SECONDS} s"
                return held(Failure(Cause.KUBELET_HUNG, why))
            where = f" in {running.machine.name}" if running.machine.name else ""
            return Fine(f"kubelet (pid {running.pid}{where}) accepts connections", instance=running.pid)
        return self._wait_for_kubelet()

    def _wait_for_kubelet(self) -> Verdict:
        names = flex.UNITS if self.in_machine else [kubelet.unit_name()]
        # A unit that runs says the most, and next one that has failed.
        unit = max(map(systemd.unit, names), key=lambda unit: (unit.running, unit.state == "failed"))
        if unit.state == "failed" or (self.in_machine and unit.crashed):
            return held(flex.start_failure(unit.name), poll=5)
        if not unit.running:
            # For as long as it takes: kubelet may be installed later.
            return Waiting("waiting for kubelet", poll=2, seen=Seen(advertised_gpus=0))
        then = Failure(
            self.cause, f"kubelet was started, but has had no device plugin socket for {self.patience:g} s"
        )
        return Waiting(
            "waiting for kubelet", patience=self.patience, then=then, poll=0.1 if unit.active else 2
        )
