"""Somebody else's plugin, such as the GPU Operator's."""

from dataclasses import dataclass

from nodeagent.config.schema import Kubelet as KubeletSettings
from nodeagent.engine.step import Verdict, Waiting
from nodeagent.errors import Cause
from nodeagent.host import kubelet
from nodeagent.host.kubeconfig import Unreachable
from nodeagent.host.kubelet import DEVICE_PLUGINS, REGISTRY, UNIT
from nodeagent.steps import Host, HostStep, dra
from nodeagent.steps.plugins import DRA_DRIVER
from nodeagent.steps.serving import api_is_down, counted


@dataclass(frozen=True, kw_only=True)
class GpusListed(HostStep):
    """With no allocator of the agent's, the node is ready once somebody else's plugin serves the GPUs."""

    gpus: int
    nvml_seconds: float
    kubelet: KubeletSettings
    cause = Cause.DEVICE_PLUGIN_FAILED
    watches = (UNIT, DEVICE_PLUGINS, REGISTRY)
    interval = 5

    def check(self, host: Host) -> Verdict:
        if running := kubelet.find():
            try:
                if listed := running.allocatable() or dra.published(host, running, DRA_DRIVER, self.kubelet):
                    return counted(host, listed, self.gpus, self.cause, self.nvml_seconds)
            except Unreachable as error:
                return api_is_down(error)
        return Waiting("waiting for a device plugin that somebody else runs", poll=5, seen={"advertised": 0})
