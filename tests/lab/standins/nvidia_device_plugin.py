"""NVIDIA's device plugin. Like the real one, it stays up whether or not kubelet knows of it."""

import math
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from . import cdi, flags, nvml, rpc
from .controls import delay, fault
from .rpc import field, fields

SOCKET = Path("/var/lib/kubelet/device-plugins/nvidia-gpu.sock")
CDI_KIND = "k8s.device-plugin.nvidia.com/gpu"
CDI_SPEC = Path("/var/run/cdi/k8s.device-plugin.nvidia.com-gpu.json")
REGISTER_SECONDS = 5
RETRY_SECONDS = 30
FLAGS = {
    "mig-strategy": "none",
    "fail-on-init-error": True,
    "pass-device-specs": False,
    "device-list-strategy": "envvar",
    "device-id-strategy": "uuid",
    "nvidia-driver-root": "/",
    "container-driver-root": "/driver-root",
    "nvidia-cdi-hook-path": "/usr/bin/nvidia-ctk",
    "gds-enabled": False,
    "gdrcopy-enabled": False,
    "mofed-enabled": False,
    "kubelet-socket": str(SOCKET.with_name("kubelet.sock")),
    "config-file": "",
    "mps-root": "",
    "imex-channel-ids": "",
}


class Plugin:
    def __init__(self) -> None:
        self.options = flags.parse(FLAGS)
        if self.options.device_list_strategy not in ("envvar", "cdi-cri"):
            sys.exit("the lab's device plugin has only the envvar and cdi-cri strategies")
        if self.options.mig_strategy not in ("none", "single", "mixed"):
            sys.exit(f"unknown MIG strategy: {self.options.mig_strategy}")
        self.uses_cdi = self.options.device_list_strategy == "cdi-cri"
        self.kubelet = Path(self.options.kubelet_socket)
        self.server = None
        self.gpus: dict[str, nvml.Gpu] = {}
        self.start_at = 0.0

    def run(self) -> None:
        signal.signal(signal.SIGHUP, lambda *_: setattr(self, "start_at", 0.0))
        seen = self.kubelet_identity()
        while True:
            current = self.kubelet_identity()
            if current not in (seen, None):
                self.start_at = 0.0
            seen = current
            if time.monotonic() >= self.start_at and fault("plugin-silent") is None:
                self.start_at = math.inf if self.start() else time.monotonic() + RETRY_SECONDS
            time.sleep(0.1)

    def kubelet_identity(self) -> tuple[int, int] | None:
        try:
            status = self.kubelet.stat()
        except FileNotFoundError:
            return None
        return status.st_ino, status.st_mtime_ns

    def start(self) -> bool:
        self.stop()
        version, gpus = nvml.discover()
        self.gpus = {gpu.uuid: gpu for gpu in gpus}
        if not gpus:
            print("No devices found. Waiting indefinitely.", flush=True)
            return True
        if self.uses_cdi:
            self.write_spec(version)
        methods = {
            "GetDevicePluginOptions": lambda *_: b"",
            "ListAndWatch": self.list_and_watch,
            "Allocate": self.allocate,
        }
        self.server = rpc.serve(SOCKET, "v1beta1.DevicePlugin", methods)
        request = field(1, "v1beta1") + field(2, SOCKET.name) + field(3, "nvidia.com/gpu")
        if rpc.call(self.kubelet, "/v1beta1.Registration/Register", request, REGISTER_SECONDS):
            print("Registered device plugin for 'nvidia.com/gpu' with Kubelet", flush=True)
            return True
        print(f"Could not register device plugin; retrying in {RETRY_SECONDS}s", flush=True)
        self.stop()
        return False

    def stop(self) -> None:
        if self.server:
            self.server.stop(0).wait()
            self.server = None
            SOCKET.unlink(missing_ok=True)

    def write_spec(self, version: str) -> None:
        flags.require_driver_root(self.options.container_driver_root)
        try:
            cdi.save(CDI_SPEC, cdi.spec(CDI_KIND, version, {uuid: [gpu] for uuid, gpu in self.gpus.items()}))
        except FileNotFoundError as error:
            print(f"Failed to create CDI spec: {error}", flush=True)

    def list_and_watch(self, _request: bytes, context) -> Iterator[bytes]:
        ended = threading.Event()
        context.add_callback(ended.set)
        yield field(1, *(field(1, uuid) + field(2, "Healthy") for uuid in self.gpus))
        ended.wait()

    def allocate(self, request: bytes, _context) -> bytes:
        wanted = [[uuid.decode() for uuid in fields(container)[1]] for container in fields(request)[1]]
        return field(1, *map(self.grant, wanted))

    def grant(self, uuids: list[str]) -> bytes:
        if self.uses_cdi:
            response = field(5, *(field(1, f"{CDI_KIND}={uuid}") for uuid in uuids))
        else:
            response = field(1, field(1, "NVIDIA_VISIBLE_DEVICES") + field(2, ",".join(uuids)))
        if self.options.pass_device_specs:
            paths = [node["path"] for node in cdi.control_nodes()]
            paths += [f"/dev/nvidia{self.gpus[uuid].minor}" for uuid in uuids]
            response += field(3, *(field(1, path) + field(2, path) + field(3, "rw") for path in paths))
        return response


def main() -> None:
    plugin = Plugin()
    delay("plugin")
    if fault("plugin") is not None:
        sys.exit("error starting plugins: the lab injected this failure")
    if not SOCKET.parent.is_dir():
        sys.exit(f"failed to create FS watcher for {SOCKET.parent}: no such file or directory")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        plugin.run()
    finally:
        plugin.stop()


if __name__ == "__main__":
    main()
