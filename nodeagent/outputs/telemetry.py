"""Step events in the format of AgentBaker's CSE, which Azure's guest agent collects."""

import json
import time
from datetime import datetime
from pathlib import Path

from nodeagent.model.log import log
from nodeagent.model.status import Status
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


class Telemetry:
    """One event for each outcome of each step, however often it recurs while the daemon runs."""

    def __init__(self) -> None:
        self._written: set[tuple[str, int]] = set()

    def record(self, status: Status) -> None:
        for step in status["steps"]:
            code = step["error"]["code"] if step["error"] else 0
            if (step["state"] != "done" and not code) or (step["id"], code) in self._written:
                continue
            self._written.add((step["id"], code))
            began = (ended := time.time()) - step["seconds"]
            message = f"E{code} {step['message']}" if code else step["message"]
            event = {
                "Timestamp": _time(began),
                "OperationId": _time(ended),
                "Version": "1.23",
                "TaskName": f"AKS.CSE.{_TASKS.get(step['id'], 'nodeagent.' + step['id'])}",
                "EventLevel": "Informational",
                "Message": f"Completed: {step['id']}: {message}",
                "EventPid": "0",
                "EventTid": "0",
            }
            number = int(began * 1000)
            try:
                while (path := _DIRECTORY / f"{number}.json").exists():
                    number += 1
                files.write(path, json.dumps(event) + "\n")
            except OSError as error:
                log.warning(f"its event for AKS was not written: {error}", step=step["id"])
