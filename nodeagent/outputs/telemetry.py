"""Step events in the format of AgentBaker's CSE, which Azure's guest agent collects."""

import json
import time
from datetime import datetime
from pathlib import Path

from nodeagent.model.log import log
from nodeagent.model.status import Status, StepStatus
from nodeagent.system import files

_DIRECTORY = Path("/var/log/azure/Microsoft.Azure.Extensions.CustomScript/events")
# Where AgentBaker has the same step, its name is kept, so that queries go on working.
_TASKS = {
    "driver-packages": "ensureGPUDrivers.configGPUDrivers",
    "driver-sysexts": "configGPUDrivers.installGPUDriverSysext",
    "kernel-modules": "configGPUDrivers.waitForNvidiaModprobe",
    "persistence": "configGPUDrivers.waitForNvidiaSmi",
    "fabric": "nvidia-fabricmanager",
    "mig": "ensureMigPartition",
    "allocator-package": "installNvidiaManagedExpPkgFromCache",
    "device-plugin": "start.nvidia-device-plugin",
    "dra-driver": "start.dra-driver-nvidia-gpu",
    "dcgm": "start.nvidia-dcgm",
    "dcgm-exporter": "start.nvidia-dcgm-exporter",
}


def _time(moment: float) -> str:
    return datetime.fromtimestamp(moment).isoformat(" ", "milliseconds")


def _write_event(step: StepStatus, code: int) -> None:
    ended = time.time()
    began = ended - step["seconds"]
    task = _TASKS.get(step["id"], f"nodeagent.{step['id']}")
    message = f"E{code} {step['message']}" if code else step["message"]
    event = {
        "Timestamp": _time(began),
        "OperationId": _time(ended),
        "Version": "1.23",
        "TaskName": f"AKS.CSE.{task}",
        "EventLevel": "Informational",
        "Message": f"Completed: {step['id']}: {message}",
        "EventPid": "0",
        "EventTid": "0",
    }
    milliseconds = int(began * 1000)
    try:
        while (path := _DIRECTORY / f"{milliseconds}.json").exists():
            milliseconds += 1
        files.write(path, json.dumps(event) + "\n")
    except OSError as error:
        log.warning(f"its event for AKS was not written: {error}", step=step["id"])


class Telemetry:
    """One event for each outcome of each step, however often it recurs while the daemon runs."""

    def __init__(self) -> None:
        self._written: set[tuple[str, int]] = set()  # The step's id, and the error's code or 0.

    def record(self, status: Status) -> None:
        for step in status["steps"]:
            code = step["error"]["code"] if step["error"] else 0
            has_ended = step["state"] == "done" or code != 0
            if has_ended and (step["id"], code) not in self._written:
                self._written.add((step["id"], code))
                _write_event(step, code)
