"""A unit that starts the driver's daemons at a boot without the agent, as after its package is removed.

Enabling the daemons themselves would also start them at the agent's boots, before their device nodes exist.
"""

from dataclasses import dataclass

from nodeagent.engine.step import Drifted, Fine, Verdict
from nodeagent.kube.plugins import Plugin
from nodeagent.model import paths
from nodeagent.model.errors import Cause
from nodeagent.model.status import Milestone
from nodeagent.nvidia.fabric import FABRIC_MANAGER
from nodeagent.nvidia.host import Host, HostStep
from nodeagent.nvidia.licence import GRIDD
from nodeagent.nvidia.persistence import PERSISTENCED
from nodeagent.system import files, programs
from nodeagent.system.units import systemd

_WANTED = paths.UNITS / "multi-user.target.wants"
UNIT_FILE = paths.UNITS / "nvidia-daemons.service"
LINK = _WANTED / UNIT_FILE.name
_UNIT = """\
# Written by nodeagent. It does nothing while the agent is enabled, and is meant to outlast its removal.
[Unit]
Description=Start the NVIDIA driver's daemons
ConditionPathExists=!{agent}
Before={plugins}

[Service]
Type=oneshot
RemainAfterExit=yes
TimeoutStartSec=10m
# This also makes the device nodes, which nvidia-gridd looks for only as it starts.
ExecCondition={probe}
{commands}

[Install]
WantedBy=multi-user.target
"""


@dataclass(frozen=True, kw_only=True)
class DaemonsOutlastAgent(HostStep):
    id: str = "handover"
    summary: str = "boot without the agent"
    milestone: Milestone = "none"
    fabric_manager: bool
    licence: bool
    plugins: tuple[Plugin, ...]  # They start after the daemons.
    cause = Cause.FILE_ACCESS_FAILED
    repairs = False

    def _text(self) -> str:
        actions = [("start", PERSISTENCED)]
        if self.fabric_manager:
            actions.append(("start", FABRIC_MANAGER))
        if self.licence:
            actions.append(("restart", GRIDD))  # Its own installer may have enabled it.
        return _UNIT.format(
            agent=_WANTED / paths.SERVICE,
            plugins=" ".join(plugin.unit for plugin in self.plugins),
            probe=systemd.command_line(programs.find("nvidia-smi") or "/usr/bin/nvidia-smi", "-L"),
            commands="\n".join(f"ExecStart=-systemctl {verb} {unit}" for verb, unit in actions),
        )

    def check(self, host: Host) -> Verdict:
        if systemd.is_masked(UNIT_FILE.name):
            return Fine(f"{UNIT_FILE.name} is masked")
        if files.read(UNIT_FILE) != self._text() or not LINK.is_symlink():
            return Drifted(f"writing {UNIT_FILE.name}")
        return Fine(f"{UNIT_FILE.name} would start the driver's daemons")

    def apply(self, host: Host) -> None:
        # systemd reads both at the next boot, so a serving node is spared a reload.
        files.write(UNIT_FILE, self._text())
        if not LINK.is_symlink():
            _WANTED.mkdir(exist_ok=True)
            LINK.symlink_to(UNIT_FILE)
