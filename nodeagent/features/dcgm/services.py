"""DCGM and its exporter. Nothing waits for them, and their failures only warn."""

import socket
import time
from dataclasses import dataclass, replace

from nodeagent.engine.step import Drifted, Fine, Verdict
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.status import Milestone
from nodeagent.nvidia.driver.packages.companions import Installed
from nodeagent.nvidia.host import Host, HostStep, PendingInstall
from nodeagent.system import files, programs
from nodeagent.system.stored import state
from nodeagent.system.units import systemd
from nodeagent.system.web import http

_START_SECONDS = 60
_MOST_METRICS_BYTES = 16 << 20
_DROP_IN = """\
# Written by nodeagent, which starts this unit once the driver works.
[Service]
{settings}Restart=always
RestartSec=10
StandardOutput=journal
StandardError=journal
"""


@dataclass(frozen=True)
class Service:
    unit: str
    program: str
    cause: Cause


HOST_ENGINE = Service("nvidia-dcgm.service", "nv-hostengine", Cause.DCGM_FAILED)
EXPORTER = Service("nvidia-dcgm-exporter.service", "dcgm-exporter", Cause.DCGM_EXPORTER_FAILED)


@dataclass(frozen=True, kw_only=True)
class MonitorRuns(HostStep):
    """Installs and runs one of the two services, and checks that it answers on its port."""

    milestone: Milestone = "none"
    service: Service
    packages: Installed
    port: int
    cause = Cause.DCGM_FAILED
    watches = (
        HOST_ENGINE.unit,
        EXPORTER.unit,
        *(str(systemd.drop_in(each.unit)) for each in (HOST_ENGINE, EXPORTER)),
    )
    backoff = 30

    def _drop_in(self) -> str:
        if self.service is HOST_ENGINE:
            return _DROP_IN.format(settings="")
        program = programs.find(self.service.program) or self.service.program
        words = (program, "-f", "/etc/dcgm-exporter/default-counters.csv", "--address", f":{self.port}")
        return _DROP_IN.format(settings=f"ExecStart=\nExecStart={systemd.command_line(*words)}\n")

    def _answers(self) -> bool:
        try:
            if self.service is HOST_ENGINE:
                socket.create_connection(("127.0.0.1", self.port), timeout=2).close()
                return True
            url = f"http://127.0.0.1:{self.port}/metrics"
            with http.opened(url, self.service.cause, direct=True, seconds=10) as reply:
                return b"DCGM_FI_" in reply.checked().body(_MOST_METRICS_BYTES)
        except (OSError, Failure):
            return False

    def check(self, host: Host) -> Verdict:
        unit = self.service.unit
        if missing := self.packages.missing():
            return Drifted(f"installing {', '.join(missing)}")
        if state.is_unfinished(unit) or files.read(systemd.drop_in(unit)) != self._drop_in():
            return Drifted(f"{unit} needs its settings")
        if not (systemd.unit(unit).active and self._answers()):
            return Drifted(f"{unit} does not answer on port {self.port}")
        return Fine(f"it answers on port {self.port}")

    def apply(self, host: Host) -> None:
        try:
            if isinstance(self.packages.check(host), Drifted):
                self.packages.apply(host)
            self._start()
        except (Failure, OSError) as error:
            failure = Failure.of(error)
            raise Failure(self.service.cause, failure.message, transient=failure.transient) from None

    def for_image(self) -> HostStep | None:
        return self.packages if self.packages.manager else None

    def pending_install(self) -> PendingInstall | None:
        pending = self.packages.pending_install()
        return replace(pending, warns_with=self.service.cause) if pending else None

    def _start(self) -> None:
        unit = self.service.unit
        deadline = time.monotonic() + _START_SECONDS
        state.mark_unfinished(unit)
        files.write(systemd.drop_in(unit), self._drop_in())
        may_keep_running = self.service is HOST_ENGINE and systemd.unit(unit).active and self._answers()
        if not may_keep_running:
            systemd.start(unit, self.service.cause, restart=True)
        state.mark_finished(unit)
        while not self._answers():
            if not systemd.unit(unit).active:
                raise Failure(self.service.cause, systemd.exit_summary(unit))
            if time.monotonic() > deadline:
                raise Failure(self.service.cause, f"{unit} runs, but does not answer on port {self.port}")
            time.sleep(0.25)
