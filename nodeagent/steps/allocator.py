"""Runs the allocator, and holds that kubelet lists the GPUs now. An active unit proves nothing."""

import time
from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from nodeagent.config.schema import Kubelet as KubeletSettings
from nodeagent.engine.step import Drifted, Fine, Verdict, Waiting
from nodeagent.errors import Cause, Failure
from nodeagent.host import files, grpc, kubeapi, kubelet, programs, state, systemd
from nodeagent.host.kubelet import Kubelet
from nodeagent.steps import Host, HostStep
from nodeagent.steps.exclusive import registration_socket
from nodeagent.steps.plugins import DEVICE_PLUGIN, DRA_DRIVER, Plugin

_DROP_IN = """\
# Written by nodeagent, which starts this unit once kubelet's socket accepts connections.
[Unit]
After=kubelet.service

[Service]
{settings}
Restart=always
RestartSec=2
"""
_REREGISTRATION_SECONDS = 2
_SLICE_REMOVAL_SECONDS = 60


def _api_is_down(error: kubeapi.Unreachable) -> Waiting:
    return Waiting(f"waiting for the API server: {error}", poll=3)


def _counted(count: int, wanted: int, cause: Cause) -> Verdict:
    count = min(count, wanted)  # A site's own MIG slices count as more.
    message = f"kubelet lists {count} of {wanted} GPUs"
    if count >= wanted:
        return Fine(message, seen={"advertised": count})
    # Never a restart: that would make the plugin forget why it withdrew them.
    then = Failure(cause, message, severity="degraded" if count else "error")
    return Waiting(message, patience=5, then=then, seen={"advertised": count})


@dataclass(frozen=True, kw_only=True)
class _Serves(HostStep):
    gpus: int
    patience: float
    plugin: ClassVar[Plugin]

    @abstractmethod
    def settings(self, running: Kubelet) -> str:
        """Lines for [Service]. They must set the driver root, whose default suits only a container."""

    @abstractmethod
    def listed(self, running: Kubelet) -> int | None:
        """How many GPUs kubelet can grant through the plugin, or None if the plugin is not registered."""

    def _drop_in(self, running: Kubelet) -> str:
        return _DROP_IN.format(settings=self.settings(running))

    def check(self, host: Host) -> Verdict:
        unit = self.plugin.unit
        if not (running := kubelet.find()):
            return Waiting("waiting for kubelet")
        if state.owes(unit) or files.read(systemd.drop_in(unit)) != self._drop_in(running):
            return Drifted(f"{unit} needs its settings")
        try:
            count = self.listed(running) if systemd.unit(unit).active else None
        except kubeapi.Unreachable as error:
            return _api_is_down(error)
        if count is None:
            return Drifted(f"kubelet has no GPUs from the {self.plugin.title}")
        return _counted(count, self.gpus, self.cause)

    def apply(self, host: Host) -> None:
        unit, running = self.plugin.unit, kubelet.require()
        if files.read(systemd.drop_in(unit)) != (text := self._drop_in(running)):
            state.owe(unit)
            files.write(systemd.drop_in(unit), text)
        # The device plugin registers again by itself when kubelet comes back.
        by_itself = self.plugin is DEVICE_PLUGIN and not state.owes(unit) and systemd.unit(unit).active
        if by_itself and self._registers_within(_REREGISTRATION_SECONDS):
            return
        registration_socket(running.root).parent.mkdir(exist_ok=True)
        systemd.start(unit, self.cause, restart=True)
        state.settle(unit)
        if not self._registers_within(self.patience):
            words = programs.last_lines(systemd.output(unit), 2)
            raise Failure(
                self.cause, f"{unit} runs, but kubelet has no GPUs from it after {self.patience:g} s: {words}"
            )

    def _registers_within(self, seconds: float) -> bool:
        """Also true where it can no longer be told, which the next check reports."""
        unit, began = self.plugin.unit, time.monotonic()
        while (waited := time.monotonic() - began) < seconds:
            if not systemd.unit(unit).active:
                raise Failure(self.cause, systemd.obituary(unit))
            try:
                if not (running := kubelet.find()) or self.listed(running) is not None:
                    return True
            except kubeapi.Unreachable:
                return True
            time.sleep(min(0.05 + waited / 10, 1))
        return False


@dataclass(frozen=True, kw_only=True)
class DevicePluginServes(_Serves):
    strategy: str
    plugin = DEVICE_PLUGIN
    cause = Cause.DEVICE_PLUGIN_FAILED
    watches = (DEVICE_PLUGIN.unit, kubelet.UNIT)
    interval = 5

    def settings(self, running: Kubelet) -> str:
        # Variables, so that a site's own flags, for MIG or time-slicing, stay and win.
        # With device specs, the GPU is in the container's cgroup rules, and survives a daemon-reload.
        return (
            f"Environment=DRIVER_ROOT_CTR_PATH=/ PASS_DEVICE_SPECS=true DEVICE_LIST_STRATEGY={self.strategy}"
        )

    def listed(self, running: Kubelet) -> int | None:
        if count := running.allocatable_gpus():
            return count
        socket = kubelet.DEVICE_PLUGINS / "nvidia-gpu.sock"
        return 0 if grpc.listener(socket) is not None and kubelet.reported_all_unhealthy(socket) else None


@dataclass(frozen=True, kw_only=True)
class DraDriverServes(_Serves):
    kubelet: KubeletSettings
    plugin = DRA_DRIVER
    cause = Cause.DRA_DRIVER_FAILED
    watches = (DRA_DRIVER.unit, "kubelet.service")
    interval = 30

    def settings(self, running: Kubelet) -> str:
        command = systemd.command_line(
            programs.find(self.plugin.program) or self.plugin.program,
            "--container-driver-root=/",
            f"--kubeconfig={self.kubelet.kubeconfig or running.kubeconfig}",
            f"--node-name={self._node(running)}",
            "--image-name=",
            "--cdi-root=/var/run/cdi",
            f"--kubelet-registrar-directory-path={running.root}/plugins_registry",
            f"--kubelet-plugins-directory-path={running.root}/plugins",
        )
        return f"ExecStart=\nExecStart={command}"

    def _node(self, running: Kubelet) -> str:
        return (self.kubelet.node_name or running.node_name).lower()

    def listed(self, running: Kubelet) -> int | None:
        # A slice outlives its plugin, so the sockets must be live too.
        sockets = (
            registration_socket(running.root),
            running.root / "plugins" / kubelet.DRA_DRIVER_NAME / "dra.sock",
        )
        if any(grpc.listener(socket) is None for socket in sockets):
            return None
        # A kubelet that starts is about to delete the slice, and an older plugin takes a minute to notice.
        started = systemd.started_at(kubelet.UNIT)
        if systemd.started_at(DRA_DRIVER.unit) < started > time.monotonic() - _SLICE_REMOVAL_SECONDS:
            return None
        kubeconfig = self.kubelet.kubeconfig or running.kubeconfig
        return kubeapi.published_gpus(kubeconfig, self._node(running), kubelet.DRA_DRIVER_NAME) or None


@dataclass(frozen=True, kw_only=True)
class DraServed(HostStep):
    kubelet: KubeletSettings
    cause = Cause.DRA_NOT_SERVED
    interval = 600

    def check(self, host: Host) -> Verdict:
        try:
            version = kubeapi.resource_version(self.kubelet.kubeconfig or kubelet.require().kubeconfig)
        except kubeapi.Unreachable as error:
            return _api_is_down(error)
        if not version:
            raise Failure(self.cause, "the API server has no version of resource.k8s.io with ResourceSlices")
        return Fine(f"the cluster serves resource.k8s.io/{version}")


@dataclass(frozen=True, kw_only=True)
class GpusListed(HostStep):
    """With no allocator of the agent's, the node is ready once somebody else's plugin serves the GPUs."""

    gpus: int
    cause = Cause.DEVICE_PLUGIN_FAILED
    watches = (kubelet.UNIT,)
    interval = 5

    def check(self, host: Host) -> Verdict:
        running = kubelet.find()
        if count := running and running.allocatable_gpus():
            return _counted(count, self.gpus, self.cause)
        return Waiting("waiting for a device plugin that somebody else runs", poll=5, seen={"advertised": 0})
