"""Waits for kubelet, which the agent never starts or restarts."""

from dataclasses import dataclass

from nodeagent.engine.step import Fine, Verdict, Waiting
from nodeagent.errors import Cause, Failure
from nodeagent.host import kubelet, systemd
from nodeagent.steps import Host, HostStep


@dataclass(frozen=True, kw_only=True)
class KubeletListens(HostStep):
    patience: float
    cause = Cause.KUBELET_DOWN
    watches = (kubelet.UNIT,)
    interval = 10

    def check(self, host: Host) -> Verdict:
        if running := kubelet.find():
            return Fine(f"kubelet (pid {running.pid}) accepts connections")
        unit = systemd.unit(kubelet.UNIT)
        if unit.state == "failed":
            raise Failure(self.cause, systemd.obituary(kubelet.UNIT))
        if not unit.running:
            # For as long as it takes: it may be installed later.
            return Waiting("waiting for kubelet", poll=2, seen={"advertised": 0})
        then = Failure(
            self.cause, f"kubelet was started, but has had no device plugin socket for {self.patience:g} s"
        )
        return Waiting(
            "waiting for kubelet", patience=self.patience, then=then, poll=0.1 if unit.active else 2
        )
