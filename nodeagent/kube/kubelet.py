"""What the running kubelet says, through its sockets."""

import base64
import json
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nodeagent.config.schema import Kubelet as Settings
from nodeagent.kube import cri, grants, grpc, kubelet_startup
from nodeagent.kube.distributions import flex, standard
from nodeagent.kube.grants import Grant
from nodeagent.kube.kubeconfig import Kubeconfig
from nodeagent.kube.kubelet_startup import Startup
from nodeagent.model.errors import Cause, Failure
from nodeagent.system import files
from nodeagent.system.units.machines import HOST, Machine

UNIT = "kubelet.service"
UNITS = standard.UNITS  # That one, and those of the distributions that bring their own kubelet.
# kubelet and the device plugin both hard-code this directory, whatever --root-dir says.
DEVICE_PLUGINS = "/var/lib/kubelet/device-plugins"
REGISTRY = "/var/lib/kubelet/plugins_registry"
_LISTER = "/v1.PodResourcesLister"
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
    def startup(self) -> Startup:
        return kubelet_startup.of_process(self.pid, self.machine)

    @property
    def unit(self) -> str:
        return self.machine.unit(self.startup.unit)

    def runtime(self) -> cri.Runtime | None:
        """The container runtime that it uses, if that answers."""
        return cri.ask(self.startup.socket, self.machine)

    @property
    def root(self) -> Path:
        """As its machine sees it."""
        return Path(self.startup.flag("--root-dir") or "/var/lib/kubelet")

    @property
    def device_plugins(self) -> Path:
        return self.machine.file(DEVICE_PLUGINS)

    @property
    def _checkpoint(self) -> Path:
        return self.device_plugins / "kubelet_internal_checkpoint"

    @property
    def _pod_resources(self) -> Path:
        return self.machine.file(self.root / "pod-resources/kubelet.sock")

    def kubeconfig(self, settings: Settings) -> Kubeconfig:
        path = settings.kubeconfig or self.startup.flag("--kubeconfig")
        return Kubeconfig(path or "/var/lib/kubelet/kubeconfig", self.machine, self.pid)

    def node_name(self, settings: Settings) -> str:
        named = settings.node_name or self.startup.flag("--hostname-override")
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

    def is_silent(self, seconds: float) -> bool:
        return grpc.is_silent(self._pod_resources, f"{_LISTER}/GetAllocatableResources", seconds)

    def silent_plugin(self, driver: str | None, seconds: float) -> Path | None:
        """The socket on which that DRA driver, or for None a device plugin, listens and does not answer.

        NVIDIA's plugins answer both calls from memory, with no lock and no log line, however busy they are.
        """
        if driver:
            sockets, method = [self.dra_sockets(driver)[0]], "/pluginregistration.Registration/GetInfo"
        else:
            sockets, method = self.nvidia_sockets(), "/v1beta1.DevicePlugin/GetDevicePluginOptions"
        return next(
            (each for each in sockets if each.exists() and grpc.is_silent(each, method, seconds)), None
        )

    def allocatable(self) -> set[str]:
        """What a device plugin offers now. The checkpoint would list a dead plugin's too."""
        with self._asked("GetAllocatableResources") as answer:
            return _devices(list(grpc.fields(answer, 1)))

    def sample_grant(self, leave_out: Collection[str] = ()) -> tuple[str, Grant] | None:
        """One device on offer, by UUID, and what the device plugin would give a container for it."""
        with self._asked("GetAllocatableResources") as answer:
            offered = [
                (grpc.text(entry, 1), name.decode(errors="replace"))
                for entry in grpc.fields(answer, 1)
                if grpc.text(entry, 1).encode().startswith(_RESOURCE)
                for name in grpc.fields(entry, 2)
            ]
        offered = [each for each in offered if each[1].partition("::")[0] not in leave_out]
        if not offered:
            return None
        resource, device = min(offered)
        socket = self.device_plugins / f"nvidia-{resource.partition('/')[2]}.sock"
        try:
            return device.partition("::")[0], grants.from_plugin(socket, device)
        except grpc.CallFailed as error:
            raise Failure(Cause.DEVICE_PLUGIN_FAILED, f"it would grant no GPU: {error}") from None

    def pods_granted_by_variable(self) -> list[str]:
        """Those whose containers need NVIDIA's runtime as the default, should they start again."""
        granted = set()
        with suppress(*_DAMAGED):
            for pod, entry in self._checkpoint_entries():
                if grants.VARIABLE.encode() in base64.b64decode(entry["AllocResp"]):
                    granted.add(pod.replace("_", "/"))
        return [pod for pod in self.pods_with_gpus(claims=None) if pod in granted]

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

    def _checkpoint_entries(self) -> Iterator[tuple[str, Any]]:
        """NVIDIA's grants, each with its pod as NAMESPACE_NAME. The checkpoint knows pods by their UID."""
        logs = files.listing(self.machine.file("/var/log/pods")) or []
        names = {uid: name for name, _, uid in (each.rpartition("_") for each in logs)}
        for entry in json.loads(files.read(self._checkpoint) or "")["Data"]["PodDeviceEntries"]:
            if entry["ResourceName"].encode().startswith(_RESOURCE) and entry["PodUID"] in names:
                yield names[entry["PodUID"]], entry

    def _recorded_grants(self) -> dict[str, set[str]]:
        """The devices of each pod. Only the checkpoint has an init container's."""
        recorded: dict[str, set[str]] = {}
        with suppress(*_DAMAGED):
            for pod, entry in self._checkpoint_entries():
                ids = (each for of_numa_node in entry["DeviceIDs"].values() for each in of_numa_node)
                recorded.setdefault(pod, set()).update(name.partition("::")[0] for name in ids)
        return recorded

    def _hides_claims(self) -> bool:
        """Before 1.34 it lists them only behind a feature gate."""
        version = self.startup.version
        return version is not None and version < (1, 34)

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
        try:
            yield grpc.call(self._pod_resources, f"{_LISTER}/{method}")
        except grpc.CallFailed as error:
            raise Failure(Cause.KUBELET_DOWN, str(error), transient=True) from None


def find() -> Kubelet | None:
    """kubelet tells systemd that it is ready before this socket exists."""
    for machine in (*flex.running(), HOST):
        if (pid := grpc.listener(machine.file(f"{DEVICE_PLUGINS}/kubelet.sock"))) is not None:
            return Kubelet(pid, machine)
    return None


def places() -> tuple[Machine, ...]:
    """Everywhere that kubelet and its plugins may run now."""
    return (HOST, *flex.running())


def startup() -> Startup | None:
    """Of the kubelet that runs, or else of the one that is installed."""
    running = find()
    return running.startup if running else kubelet_startup.of_installed_unit()


def unit_name() -> str:
    found = startup()
    return found.unit if found else UNIT


def require() -> Kubelet:
    if found := find():
        return found
    raise Failure(Cause.KUBELET_DOWN, "kubelet's socket does not accept connections", transient=True)
