"""What the running kubelet says, through its sockets."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from nodeagent.errors import Cause, Failure
from nodeagent.host import files, grpc, processes

UNIT = "kubelet.service"
# kubelet and the device plugin both hard-code this directory, whatever --root-dir says.
DEVICE_PLUGINS = Path("/var/lib/kubelet/device-plugins")
_RESOURCE = "nvidia.com/"
DRA_DRIVER_NAME = "gpu.nvidia.com"


@dataclass(frozen=True)
class Kubelet:
    pid: int

    @property
    def root(self) -> Path:
        return Path(processes.flag(self.pid, "--root-dir") or "/var/lib/kubelet")

    @property
    def kubeconfig(self) -> str:
        return processes.flag(self.pid, "--kubeconfig") or "/var/lib/kubelet/kubeconfig"

    @property
    def node_name(self) -> str:
        return (processes.flag(self.pid, "--hostname-override") or os.uname().nodename).strip().lower()

    def allocatable_gpus(self) -> int:
        """What a device plugin offers now, replicas folded. The checkpoint would list a dead plugin's too."""
        devices = grpc.fields(self._ask("GetAllocatableResources"), 1)
        offered = [entry for entry in devices if grpc.text(entry, 1).startswith(_RESOURCE)]
        return len({name.partition(b"::")[0] for entry in offered for name in grpc.fields(entry, 2)})

    def pods_with_gpus(self, *, devices: bool = True, claims: bool = True) -> list[str]:
        """Those that got GPUs as a device plugin's devices, or through claims."""
        return [
            f"{grpc.text(pod, 2)}/{grpc.text(pod, 1)}"
            for pod in grpc.fields(self._ask("List"), 1)
            if (devices and any(name.startswith(_RESOURCE.encode()) for name in grpc.fields(pod, 3, 2, 1)))
            or (claims and DRA_DRIVER_NAME.encode() in grpc.fields(pod, 3, 5, 4, 2))
        ]

    def _ask(self, method: str) -> bytes:
        try:
            return grpc.call(self.root / "pod-resources/kubelet.sock", f"/v1.PodResourcesLister/{method}")
        except grpc.CallFailed as error:
            raise Failure(Cause.KUBELET_DOWN, str(error), transient=True) from None


def find() -> Kubelet | None:
    """kubelet tells systemd that it is ready before this socket exists."""
    pid = grpc.listener(DEVICE_PLUGINS / "kubelet.sock")
    return None if pid is None else Kubelet(pid)


def require() -> Kubelet:
    if found := find():
        return found
    raise Failure(Cause.KUBELET_DOWN, "kubelet's socket does not accept connections", transient=True)


def reported_all_unhealthy(plugin_socket: Path) -> bool:
    """Whether the plugin behind that socket has registered, and has no healthy GPU left."""
    checkpoint = DEVICE_PLUGINS / "kubelet_internal_checkpoint"
    try:
        healthy = json.loads(files.read(checkpoint) or "")["Data"]["RegisteredDevices"][f"{_RESOURCE}gpu"]
        return not healthy and checkpoint.stat().st_mtime > plugin_socket.stat().st_mtime
    except (OSError, ValueError, LookupError, TypeError):
        return False
