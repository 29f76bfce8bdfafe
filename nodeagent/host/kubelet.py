"""What the running kubelet says, through its sockets."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from nodeagent.config.schema import Kubelet as Settings
from nodeagent.errors import Cause, Failure
from nodeagent.facts import version_key
from nodeagent.host import files, grpc, machines, processes, programs
from nodeagent.host.kubeconfig import Kubeconfig
from nodeagent.host.machines import HOST, Machine

UNIT = "kubelet.service"
# kubelet and the device plugin both hard-code this directory, whatever --root-dir says.
DEVICE_PLUGINS = "/var/lib/kubelet/device-plugins"
REGISTRY = "/var/lib/kubelet/plugins_registry"
_RESOURCE = b"nvidia.com/"
DRA_DRIVER_NAME = "gpu.nvidia.com"
_DAMAGED = (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError)


def _devices(entries: list[bytes]) -> set[str]:
    """NVIDIA's among a plugin's devices, by UUID. A time-slice counts as the device that it shares."""
    return {
        name.partition(b"::")[0].decode(errors="replace")
        for entry in entries
        if next(grpc.fields(entry, 1), b"").startswith(_RESOURCE)
        for name in grpc.fields(entry, 2)
    }


@dataclass(frozen=True)
class Kubelet:
    pid: int
    machine: Machine = HOST

    @property
    def root(self) -> Path:
        """As its machine sees it."""
        return Path(processes.flag(self.pid, "--root-dir") or "/var/lib/kubelet")

    @property
    def device_plugins(self) -> Path:
        return self.machine.file(DEVICE_PLUGINS)

    @property
    def _checkpoint(self) -> Path:
        return self.device_plugins / "kubelet_internal_checkpoint"

    def kubeconfig(self, settings: Settings) -> Kubeconfig:
        path = settings.kubeconfig or processes.flag(self.pid, "--kubeconfig")
        return Kubeconfig(path or "/var/lib/kubelet/kubeconfig", self.machine, self.pid)

    def node_name(self, settings: Settings) -> str:
        named = settings.node_name or processes.flag(self.pid, "--hostname-override")
        own = files.read(self.machine.file("/etc/hostname")) if self.machine.name else None
        return (named or own or os.uname().nodename).strip().lower()

    def dra_sockets(self, driver: str) -> tuple[Path, Path]:
        """The one that kubelet finds the plugin by, and the one that it then calls."""
        root = self.machine.file(self.root)
        return root / "plugins_registry" / f"{driver}-reg.sock", root / "plugins" / driver / "dra.sock"

    def nvidia_sockets(self) -> list[Path]:
        """Those of device plugins: one for each resource."""
        names = files.listing(self.device_plugins) or []
        return [self.device_plugins / name for name in names if name.lower().startswith("nvidia")]

    def allocatable(self) -> set[str]:
        """What a device plugin offers now. The checkpoint would list a dead plugin's too."""
        with self._asked("GetAllocatableResources") as answer:
            return _devices(list(grpc.fields(answer, 1)))

    def pods_with_gpus(
        self, *, devices: bool | set[str] = True, claims: str | None = DRA_DRIVER_NAME
    ) -> list[str]:
        """Those that got any or one of `devices` from a device plugin, or a claim from that DRA driver."""

        recorded = self._recorded_grants()

        def holds(pod: bytes) -> bool:
            granted = _devices(list(grpc.fields(pod, 3, 2)))
            granted |= recorded.get(f"{grpc.text(pod, 2)}_{grpc.text(pod, 1)}", set())
            if granted & devices if isinstance(devices, set) else granted and devices:
                return True
            return claims is not None and claims.encode() in grpc.fields(pod, 3, 5, 4, 2)

        with self._asked("List") as answer:
            pods = filter(holds, grpc.fields(answer, 1))
            names = [f"{grpc.text(pod, 2)}/{grpc.text(pod, 1)}" for pod in pods]
        unseen = (
            not names and claims == DRA_DRIVER_NAME and self.has_prepared_claims() and self._hides_claims()
        )
        return ["(one that this kubelet does not name)"] if unseen else names

    def _recorded_grants(self) -> dict[str, set[str]]:
        """By NAMESPACE_NAME. Only the checkpoint has an init container's, and it knows pods by their UID."""
        logs = files.listing(self.machine.file("/var/log/pods")) or []
        names = {uid: name for name, _, uid in (each.rpartition("_") for each in logs)}
        grants: dict[str, set[str]] = {}
        with suppress(*_DAMAGED):
            for entry in json.loads(files.read(self._checkpoint) or "")["Data"]["PodDeviceEntries"]:
                if entry["ResourceName"].encode().startswith(_RESOURCE) and entry["PodUID"] in names:
                    ids = (each for of_numa_node in entry["DeviceIDs"].values() for each in of_numa_node)
                    grants.setdefault(names[entry["PodUID"]], set()).update(n.partition("::")[0] for n in ids)
        return grants

    def _hides_claims(self) -> bool:
        """Before 1.34 it lists them only behind a feature gate."""
        return (1,) < version_key(programs.run(f"/proc/{self.pid}/exe", "--version").output) < (1, 34)

    def has_prepared_claims(self) -> bool:
        """In this boot. After a reboot kubelet lists pods with their old claims, which nothing is using."""
        return any((self.machine.view / "run/cdi").glob(f"k8s.{DRA_DRIVER_NAME}-claim*"))

    def reported_all_unhealthy(self) -> bool:
        """Whether a device plugin has registered, and has no healthy GPU left."""
        try:
            since = max(s.stat().st_mtime for s in self.nvidia_sockets() if grpc.listener(s) is not None)
            registered = json.loads(files.read(self._checkpoint) or "")["Data"]["RegisteredDevices"]
            healthy = [ids for name, ids in registered.items() if name.encode().startswith(_RESOURCE)]
            return bool(healthy) and not any(healthy) and self._checkpoint.stat().st_mtime > since
        except _DAMAGED:
            return False

    @contextmanager
    def _asked(self, method: str) -> Iterator[bytes]:
        """A damaged answer shows only as it is read."""
        socket = self.machine.file(self.root / "pod-resources/kubelet.sock")
        try:
            yield grpc.call(socket, f"/v1.PodResourcesLister/{method}")
        except grpc.CallFailed as error:
            raise Failure(Cause.KUBELET_DOWN, str(error), transient=True) from None


def find() -> Kubelet | None:
    """kubelet tells systemd that it is ready before this socket exists."""
    for machine in (*machines.running(), HOST):
        if (pid := grpc.listener(machine.file(f"{DEVICE_PLUGINS}/kubelet.sock"))) is not None:
            return Kubelet(pid, machine)
    return None


def require() -> Kubelet:
    if found := find():
        return found
    raise Failure(Cause.KUBELET_DOWN, "kubelet's socket does not accept connections", transient=True)
