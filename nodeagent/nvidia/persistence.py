"""Persistence mode, and with it the first word from NVML on every GPU."""

import os
import pwd
from dataclasses import dataclass

from nodeagent.engine.step import Drifted, Fine, Seen, Verdict, Waiting
from nodeagent.kube import plugins
from nodeagent.model import paths
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.events import EVIDENCE, HARDWARE, XID
from nodeagent.model.gpus import Survey
from nodeagent.nvidia.driver import driverfiles
from nodeagent.nvidia.host import NVML_INTERVAL, Host, HostStep
from nodeagent.nvidia.kernel import first_cause
from nodeagent.nvidia.nvml import gpu_reset
from nodeagent.system import files, programs
from nodeagent.system.units import systemd

PERSISTENCED = gpu_reset.PERSISTENCED
_USER = "nvidia-persistenced"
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


def _user_flags() -> tuple[str, ...]:
    """The flags that make the daemon give up root, where its package has made a user for it."""
    if os.uname().machine == "aarch64":
        return ()  # On Grace it brings the GPUs' memory online, which only root may do.
    try:
        pwd.getpwnam(_USER)
    except KeyError:
        return ()
    return "--user", _USER


@dataclass(frozen=True, kw_only=True)
class PersistenceOn(HostStep):
    id: str = "persistence"
    summary: str = "persistence mode"
    owns_unit: bool  # The unit of an adopted driver is left as it is, and the mode is set through NVML.
    nvml_seconds: float
    cause = Cause.NVML_FAILED
    interval = NVML_INTERVAL
    watches = (
        HARDWARE,
        XID,
        EVIDENCE,
        PERSISTENCED,
        str(systemd.drop_in(PERSISTENCED)),
        *driverfiles.LIBRARY_LINKS,
    )

    def _needs_start(self) -> bool:
        unit = systemd.unit(PERSISTENCED)
        if not unit.exists:
            return self.owns_unit and bool(programs.find("nvidia-persistenced"))
        if unit.active or systemd.get(PERSISTENCED, "LoadState") == "masked":
            return False
        # A unit with StopWhenUnneeded stops again at once unless udev wants it.
        return self.owns_unit or not systemd.get(PERSISTENCED, "StopWhenUnneeded", "b")

    def _needs_drop_in(self) -> bool:
        return self.owns_unit and bool(programs.find("nvidia-persistenced"))

    def _drop_in(self) -> str:
        program = programs.find("nvidia-persistenced") or ""
        return _DROP_IN.format(command=systemd.command_line(program, *_user_flags(), "--verbose"))

    def _survey(self, host: Host, persist: bool = False) -> Survey:
        try:
            return host.nvml.survey(self.nvml_seconds, persist=persist)
        except Failure as failure:
            if failure.cause is not Cause.NVML_FAILED or failure.transient:
                raise
            raise first_cause.explain(failure, host.nvml.wanted()) from None

    def check(self, host: Host) -> Verdict:
        gpu_reset.await_end()
        # The daemon comes before any probe: without it, each probe initialises every GPU again.
        if self._needs_start():
            return Drifted(f"{PERSISTENCED} is not running")
        if self._needs_drop_in() and files.read(systemd.drop_in(PERSISTENCED)) != self._drop_in():
            return Drifted(f"{PERSISTENCED} lacks its drop-in")
        survey = self._survey(host)
        wanted = host.nvml.wanted()
        silent = [gpu for gpu in wanted if not survey.has(gpu.address)]
        if off := [gpu.address for gpu in survey.gpus if not gpu.persistent]:
            return Drifted(f"persistence mode is off on {len(off)} of {len(survey.gpus)} GPUs")
        seen = Seen(driver_gpus=len(survey.gpus))
        if survey.lost:
            addresses = ", ".join(gpu.address for gpu in silent)
            why = f"{addresses or 'a GPU'}: NVML: {survey.lost[0]}"
            lost = Failure(Cause.GPU_LOST, why, severity="degraded" if survey.gpus else "error")
            return Waiting(why, patience=0, then=lost, poll=30, seen=seen)
        if silent and len(survey.gpus) < len(wanted):
            failure = first_cause.of_missing_gpus(silent, len(survey.gpus))
            # Each probe makes the driver try the missing GPUs again, which is slow.
            return Waiting(failure.message, patience=0, then=failure, poll=30, seen=seen)
        return Fine(f"on for all {len(survey.gpus)}", seen=seen)

    def apply(self, host: Host) -> None:
        if self._needs_drop_in():
            files.write(systemd.drop_in(PERSISTENCED), self._drop_in())
            # Look for the file, because systemd may not yet have seen a newly merged sysext.
            if not any(os.path.exists(f"{place}/{PERSISTENCED}") for place in _UNIT_PLACES):
                files.write(paths.UNITS / PERSISTENCED, _UNIT)
        if self._needs_start():
            try:
                systemd.start(PERSISTENCED, Cause.UNIT_START_FAILED)
            except Failure as failure:
                raise self._not_started(host, failure) from None
        self._survey(host, persist=True)

    def _not_started(self, host: Host, failure: Failure) -> Failure:
        """Pods do not need the daemon, so a node that serves goes on, if its GPUs answer."""
        explained = first_cause.explain(failure, host.nvml.wanted())
        if explained.cause is Cause.UNIT_START_FAILED and plugins.serving():
            survey = self._survey(host, persist=True)
            if len(survey.gpus) >= len(host.nvml.wanted()):
                explained.severity = "warning"
        return explained
