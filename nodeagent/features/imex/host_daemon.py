"""The host's IMEX daemon.

The driver has one session for IMEX, which is the host's or compute domains', and never both.
"""

import time
from dataclasses import dataclass
from pathlib import Path

from nodeagent.engine.step import Drifted, Fine, Verdict, held
from nodeagent.features.imex import channel
from nodeagent.features.withdrawal import held_by_jobs
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.events import HARDWARE
from nodeagent.nvidia.host import Host, HostStep
from nodeagent.system import device_nodes, files
from nodeagent.system.stored import state
from nodeagent.system.units import systemd

UNIT = "nvidia-imex.service"
_NODES = Path("/etc/nvidia-imex/nodes_config.cfg")
_MASKED = "# Written by nodeagent, which masked this unit for compute domains.\n"
_RUN = "# Written by nodeagent, which starts this unit once the fabric is up.\n"
_STEADY_SECONDS = 1


@dataclass(frozen=True, kw_only=True)
class HostImexMasked(HostStep):
    id: str = "imex"
    summary: str = "IMEX"
    cause = Cause.IMEX_FAILED
    watches = (UNIT,)

    def check(self, host: Host) -> Verdict:
        if systemd.unit(UNIT).running or not systemd.is_masked(UNIT):
            refusal = held_by_jobs(UNIT, "is not stopped")
            return refusal or Drifted(f"{UNIT} must make way for compute domains")
        return Fine(f"{UNIT} is masked, and compute domains run their own")

    def apply(self, host: Host) -> None:
        files.write(systemd.drop_in(UNIT), _MASKED)
        systemd.set_enabled(UNIT, False)
        systemd.stop(UNIT, self.cause)
        try:
            systemd.set_masked(UNIT, True)
        except Failure as failure:
            raise Failure(self.cause, failure.message, transient=failure.transient) from None


@dataclass(frozen=True, kw_only=True)
class HostImexRuns(HostStep):
    id: str = "imex"
    summary: str = "IMEX"
    nodes: tuple[str, ...]
    cause = Cause.IMEX_FAILED
    watches = (UNIT, HARDWARE)

    def _peers_differ(self) -> bool:
        return bool(self.nodes) and (files.read(_NODES) or "").split() != list(self.nodes)

    def check(self, host: Host) -> Verdict:
        if not device_nodes.major_of(channel.IMEX_CHANNELS):
            raise Failure(Cause.NO_IMEX_CHANNELS, f"/proc/devices has no {channel.IMEX_CHANNELS}")
        if not (self.nodes or (files.read(_NODES) or "").strip()):
            return held(Failure(self.cause, f"neither imex.nodes nor {_NODES} names the domain's nodes"))
        if self._peers_differ() or state.is_unfinished(UNIT):
            return held_by_jobs(UNIT, "keeps its peers") or Drifted(f"{UNIT} needs its list of nodes")
        if not systemd.unit(UNIT).active or files.read(systemd.drop_in(UNIT)) != _RUN:
            return Drifted(f"starting {UNIT}")
        return Fine(f"{UNIT} runs, with channel 0")

    def apply(self, host: Host) -> None:
        if self._peers_differ():
            state.mark_unfinished(UNIT)
            files.write(_NODES, "".join(f"{node}\n" for node in self.nodes))
        if files.read(systemd.drop_in(UNIT)) == _MASKED:
            systemd.set_masked(UNIT, False)
        files.write(systemd.drop_in(UNIT), _RUN)
        systemd.start(UNIT, self.cause, restart=state.is_unfinished(UNIT))
        state.mark_finished(UNIT)
        time.sleep(_STEADY_SECONDS)  # The daemon reads its files only after it has started.
        if not systemd.unit(UNIT).active:
            raise Failure(self.cause, systemd.exit_summary(UNIT))
