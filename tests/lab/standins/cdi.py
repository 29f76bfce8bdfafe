"""What a container needs in order to use a GPU, in the Container Device Interface's terms."""

import json
import os
from pathlib import Path

from .nvml import Gpu

LIBRARIES = "/usr/lib/x86_64-linux-gnu"
AKS_LIBRARIES = "/usr/bin/lib64"
CONTROL_NODES = ["nvidia-modeset", "nvidia-uvm", "nvidia-uvm-tools", "nvidiactl"]


def node(path: str) -> dict:
    """As upstream, with the numbers that stat gives."""
    number = os.stat(path).st_rdev
    return {"path": path, "major": os.major(number), "minor": os.minor(number)}


def control_nodes() -> list[dict]:
    return [node(f"/dev/{name}") for name in CONTROL_NODES if os.path.exists(f"/dev/{name}")]


def gpu_node(gpu: Gpu) -> dict:
    path = f"/dev/nvidia{gpu.minor}"
    if not os.path.exists(path):
        raise FileNotFoundError(f"failed to locate device node {path}")
    return node(path)


def mounts(version: str) -> list[dict]:
    name = f"libnvidia-ml.so.{version}"
    found = AKS_LIBRARIES if os.path.exists(f"{AKS_LIBRARIES}/{name}") else LIBRARIES
    nvml = f"{found}/{name}"
    # /run/lab/driver stands for the kernel's side, and the second NVML mount for a hook's symlink.
    paths = ["/usr/bin/nvidia-smi", f"{found}/libcuda.so.{version}", nvml, "/run/lab/driver"]
    pairs = [*((path, path) for path in paths), (nvml, f"{LIBRARIES}/libnvidia-ml.so.1")]
    return [
        {"hostPath": host, "containerPath": inside, "options": ["ro", "nosuid", "nodev", "rbind", "rprivate"]}
        for host, inside in pairs
    ]


def spec(kind: str, version: str, devices: dict[str, list[Gpu]]) -> dict:
    return {
        "cdiVersion": "0.5.0",
        "kind": kind,
        "devices": [
            {"name": name, "containerEdits": {"deviceNodes": [gpu_node(gpu) for gpu in gpus]}}
            for name, gpus in devices.items()
        ],
        "containerEdits": {
            "env": ["NVIDIA_VISIBLE_DEVICES=void"],
            "deviceNodes": control_nodes(),
            "mounts": mounts(version),
        },
    }


def render(document: dict, suffix: str) -> str:
    if suffix == ".json":
        return json.dumps(document)
    import yaml  # Slow to import, and the runtime never needs it.

    return yaml.safe_dump(document, explicit_start=True, sort_keys=False)


def save(path: Path, document: dict) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{os.getpid()}.tmp")
    scratch.write_text(render(document, path.suffix))
    scratch.rename(path)
