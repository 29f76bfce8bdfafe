"""Persistence mode, and with it the first word from NVML on every GPU."""

import os
from dataclasses import dataclass

from nodeagent import paths
from nodeagent.engine.step import Drifted, Fine, Verdict
from nodeagent.errors import Cause, Failure
from nodeagent.host import driverfiles, files, inventory, kernel, programs, systemd
from nodeagent.steps import HARDWARE, NVML_INTERVAL, XID, Host, HostStep

PERSISTENCED = "nvidia-persistenced.service"
_UNIT_PLACES = (paths.UNITS, "/usr/lib/systemd/system", "/lib/systemd/system")
_UNIT = """\
# Written by nodeagent, because this driver comes with no unit. The command is in the drop-in.
[Unit]
Description=NVIDIA Persistence Daemon

[Service]
Type=forking
Restart=always
TimeoutSec=300
"""
_DROP_IN = """\
# Written by nodeagent. The packaged unit may pass --no-persistence-mode, and stop when nothing wants it.
[Unit]
StopWhenUnneeded=no

[Service]
ExecStart=
ExecStart={command}
"""


@dataclass(frozen=True, kw_only=True)
class PersistenceOn(HostStep):
    owns_unit: bool  # The unit of an adopted driver is left as it is, and the mode is set through NVML.
    nvml_seconds: float
    cause = Cause.NVML_FAILED
    interval = NVML_INTERVAL
    watches = (HARDWARE, XID, PERSISTENCED, str(systemd.drop_in(PERSISTENCED)), *driverfiles.LIBRARY_LINKS)

    def _needs_start(self) -> bool:
        unit = systemd.unit(PERSISTENCED)
        if not unit.exists:
            return self.owns_unit and bool(programs.find("nvidia-persistenced"))
        if unit.active or systemd.get(PERSISTENCED, "LoadState") == "masked":
            return False
        # Such a unit stops again at once unless udev wants it.
        return self.owns_unit or not systemd.get(PERSISTENCED, "StopWhenUnneeded", "b")

    def _drop_in(self) -> str:
        return _DROP_IN.format(
            command=systemd.command_line(programs.find("nvidia-persistenced") or "", "--verbose")
        )

    def check(self, host: Host) -> Verdict:
        # The daemon comes before any probe: without it, each probe initialises every GPU again.
        if self._needs_start():
            return Drifted(f"{PERSISTENCED} is not running")
        if (
            self.owns_unit
            and programs.find("nvidia-persistenced")
            and files.read(systemd.drop_in(PERSISTENCED)) != self._drop_in()
        ):
            return Drifted(f"{PERSISTENCED} lacks its drop-in")
        survey = host.nvml.survey(self.nvml_seconds)
        answering = {gpu.address for gpu in survey.gpus}
        silent = [
            g.address for g in inventory.pci_gpus() if not g.reserved and g.address[-12:] not in answering
        ]
        if survey.lost:
            raise Failure(Cause.GPU_LOST, f"{', '.join(silent) or 'a GPU'}: NVML: {survey.lost[0]}")
        if silent and len(survey.gpus) < sum(not gpu.reserved for gpu in inventory.pci_gpus()):
            said = kernel.messages("NVRM: GPU")[-1:]
            why = "; ".join([f"the driver has {len(survey.gpus)} GPUs, and not {', '.join(silent)}", *said])
            raise Failure(Cause.NVML_FAILED, why)
        if off := [gpu.address for gpu in survey.gpus if not gpu.persistent]:
            return Drifted(f"persistence mode is off on {len(off)} of {len(survey.gpus)} GPUs")
        return Fine(f"on for all {len(survey.gpus)}", seen={"driver": len(survey.gpus)})

    def apply(self, host: Host) -> None:
        if self.owns_unit and programs.find("nvidia-persistenced"):
            files.write(systemd.drop_in(PERSISTENCED), self._drop_in())
            # Asked of the files, because systemd may not have seen a merge yet.
            if not any(os.path.exists(f"{place}/{PERSISTENCED}") for place in _UNIT_PLACES):
                files.write(paths.UNITS / PERSISTENCED, _UNIT)
        if self._needs_start():
            systemd.start(PERSISTENCED, Cause.UNIT_START_FAILED)
        host.nvml.survey(self.nvml_seconds, persist=True)
