"""nvidia-container-runtime's edit of a container's config.json."""

import json
import sys
from pathlib import Path

from . import cdi, nvml


def main(path: Path) -> None:
    config = json.loads(path.read_text())
    environment = dict(entry.split("=", 1) for entry in config["process"]["env"])
    wanted = set(environment.get("NVIDIA_VISIBLE_DEVICES", "void").split(","))
    if wanted <= {"", "void"}:
        return
    version, gpus = nvml.discover()
    known = gpus + [mig for gpu in gpus for mig in gpu.migs]
    given = cdi.device_nodes([each for each in known if wanted & {"all", each.uuid, str(each.index)}])
    devices = config["linux"].setdefault("devices", [])
    present = {device["path"] for device in devices}
    devices += [node | {"type": "c"} for node in given + cdi.control_nodes() if node["path"] not in present]
    config["mounts"] += [
        {"source": mount["hostPath"], "destination": mount["containerPath"], "options": mount["options"]}
        for mount in cdi.mounts(version)
    ]
    path.write_text(json.dumps(config))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
