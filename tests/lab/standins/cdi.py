"""What a container needs in order to use a GPU, in the Container Device Interface's terms."""

import glob
import json
import os
import sys
from pathlib import Path

from .nvml import Device, Mig

LIBRARIES = "/usr/lib/x86_64-linux-gnu"
AKS_LIBRARIES = "/usr/bin/lib64/lib64"
CONTROL_NODES = ["nvidia-modeset", "nvidia-uvm", "nvidia-uvm-tools", "nvidiactl"]
# The variables by which a container asks NVIDIA's runtime for further device nodes.
EXTRA_NODES = {
    "NVIDIA_GDS": "/dev/nvidia-fs*",
    "NVIDIA_GDRCOPY": "/dev/gdrdrv",
    "NVIDIA_IMEX_CHANNELS": "/dev/nvidia-caps-imex-channels/channel0",
}


def node(path: str) -> dict:
    """As upstream, with the numbers that stat gives."""
    number = os.stat(path).st_rdev
    return {"path": path, "major": os.major(number), "minor": os.minor(number)}


def control_nodes() -> list[dict]:
    return [node(f"/dev/{name}") for name in CONTROL_NODES if os.path.exists(f"/dev/{name}")]


def matching_nodes(pattern: str) -> list[dict]:
    return [node(path) for path in sorted(glob.glob(pattern))]


def device_nodes(devices: list[Device]) -> list[dict]:
    """As upstream, it only warns of a MIG device's missing capability node."""
    paths = []
    for device in devices:
        paths.append(f"/dev/nvidia{device.minor}")
        if not os.path.exists(paths[-1]):
            raise FileNotFoundError(f"failed to locate device node {paths[-1]}")
        for path in device.caps if isinstance(device, Mig) else []:
            if os.path.exists(path):
                paths.append(path)
            else:
                print(f"Could not locate {path}", file=sys.stderr)
    return [node(path) for path in dict.fromkeys(paths)]


def mounts(version: str) -> list[dict]:
    name = f"libnvidia-ml.so.{version}"
    found = AKS_LIBRARIES if os.path.exists(f"{AKS_LIBRARIES}/{name}") else LIBRARIES
    nvml = f"{found}/{name}"
    # The second NVML mount stands for a hook's symlink.
    paths = ["/usr/bin/nvidia-smi", f"{found}/libcuda.so.{version}", nvml]
    # As upstream, the optional libraries that exist at this moment.
    paths += glob.glob(f"{found}/libnvidia-encode.so.{version}")
    pairs = [*((path, path) for path in paths), (nvml, f"{LIBRARIES}/libnvidia-ml.so.1")]
    return [
        {"hostPath": host, "containerPath": inside, "options": ["ro", "nosuid", "nodev", "rbind", "rprivate"]}
        for host, inside in pairs
    ]


def spec(kind: str, version: str, devices: dict[str, list[Device]], hook: str) -> dict:
    command = [os.path.basename(hook), *(["hook"] if hook.endswith("nvidia-ctk") else []), "update-ldcache"]
    return {
        "cdiVersion": "0.5.0",
        "kind": kind,
        "devices": [
            {"name": name, "containerEdits": {"deviceNodes": device_nodes(members)}}
            for name, members in devices.items()
        ],
        "containerEdits": {
            "env": ["NVIDIA_VISIBLE_DEVICES=void"],
            "deviceNodes": control_nodes(),
            "hooks": [{"hookName": "createContainer", "path": hook, "args": command}],
            "mounts": mounts(version),
        },
    }


def render(document: dict, suffix: str) -> str:
    if suffix == ".json":
        return json.dumps(document)
    import yaml  # Slow to import, and the runtime never needs it.

    return yaml.dump(document, Dumper=yaml.CSafeDumper, explicit_start=True, sort_keys=False)


def save(path: Path, document: dict) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f"spec.{os.getpid()}.tmp")  # As upstream, a kill leaves it behind.
    scratch.write_text(render(document, path.suffix))
    scratch.rename(path)
