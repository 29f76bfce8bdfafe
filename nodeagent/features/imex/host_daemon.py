"""IMEX. The driver has one session for it, so it is the host's or compute domains', and never both."""

import time
from dataclasses import dataclass
from pathlib import Path

from nodeagent.engine.step import Drifted, Fine, Verdict, Waiting, held
from nodeagent.kube import kubelet
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.events import HARDWARE
from nodeagent.nvidia.host import Host, HostStep
from nodeagent.system import device_nodes, files
from nodeagent.system.stored import state
from nodeagent.system.units import systemd

IMEX = "nvidia-imex.service"
_NODES = Path("/etc/nvidia-imex/nodes_config.cfg")
_MASKED = "# Written by nodeagent, which masked this unit for compute domains.\n"
_RUN = "# Written by nodeagent, which starts this unit once the fabric is up.\n"
_STEADY_SECONDS = 1


def refusal(fate: str) -> Waiting | None:
    """Jobs that span nodes would lose each other's memory."""
    running = kubelet.find() if systemd.unit(IMEX).active else None
    if not (pods := running and running.pods_with_gpus()):
        return None
    why = f"{IMEX} {fate} while GPUs are held by {', '.join(pods[:8])}"
    return held(Failure(Cause.GPUS_BUSY, why, severity="pending"))


@dataclass(frozen=True, kw_only=True)
class HostImexMasked(HostStep):
    cause = Cause.IMEX_FAILED
    watches = (IMEX,)

    def check(self, host: Host) -> Verdict:
        if systemd.unit(IMEX).running or not systemd.is_masked(IMEX):
            return refusal("is not stopped") or Drifted(f"{IMEX} must make way for compute domains")
        return Fine(f"{IMEX} is masked, and compute domains run their own")

    def apply(self, host: Host) -> None:
        files.write(systemd.drop_in(IMEX), _MASKED)
        systemd.set_enabled(IMEX, False)
        systemd.stop(IMEX, self.cause)
        try:
            systemd.set_masked(IMEX, True)
        except Failure as failure:
            raise Failure(self.cause, failure.message, transient=failure.transient) from None


@dataclass(frozen=True, kw_only=True)
class HostImexRuns(HostStep):
    nodes: tuple[str, ...]
    cause = Cause.IMEX_FAILED
    watches = (IMEX, HARDWARE)

    def _peers_differ(self) -> bool:
        return bool(self.nodes) and (files.read(_NODES) or "").split() != list(self.nodes)

    def check(self, host: Host) -> Verdict:
        if not device_nodes.major_of(device_nodes.IMEX_CHANNELS):
            raise Failure(Cause.NO_IMEX_CHANNELS, f"/proc/devices has no {device_nodes.IMEX_CHANNELS}")
        if not (self.nodes or (files.read(_NODES) or "").strip()):
            return held(Failure(self.cause, f"neither imex.nodes nor {_NODES} names the domain's nodes"))
        if self._peers_differ() or state.owes(IMEX):
            return refusal("keeps its peers") or Drifted(f"{IMEX} needs its list of nodes")
        if not systemd.unit(IMEX).active or files.read(systemd.drop_in(IMEX)) != _RUN:
            return Drifted(f"starting {IMEX}")
        return Fine(f"{IMEX} runs, with channel 0")

    def apply(self, host: Host) -> None:
        if self._peers_differ():
            state.owe(IMEX)
            files.write(_NODES, "".join(f"{node}\n" for node in self.nodes))
        if files.read(systemd.drop_in(IMEX)) == _MASKED:
            systemd.set_masked(IMEX, False)
        files.write(systemd.drop_in(IMEX), _RUN)
        systemd.start(IMEX, self.cause, restart=state.owes(IMEX))
        state.settle(IMEX)
        time.sleep(_STEADY_SECONDS)  # It reads its files only after it has started.
        if not systemd.unit(IMEX).active:
            raise Failure(self.cause, systemd.exit_summary(IMEX))
