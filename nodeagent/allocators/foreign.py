"""Somebody else's plugin, such as the GPU Operator's."""

from dataclasses import dataclass, field, replace

from nodeagent.allocators import offers
from nodeagent.allocators.injection.strategy import KEY, Wishes, edits_containerd
from nodeagent.config.schema import Health
from nodeagent.config.schema import Kubelet as KubeletSettings
from nodeagent.engine.step import Fine, Seen, Verdict, Waiting, held
from nodeagent.health import lookout
from nodeagent.kube import grpc, kubelet
from nodeagent.kube.kubeconfig import Unreachable
from nodeagent.kube.kubelet import DEVICE_PLUGINS, REGISTRY, UNITS, Kubelet
from nodeagent.kube.plugins import ALLOCATORS, DRA_DRIVER, PLUGIN_SPEC
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.status import Milestone
from nodeagent.nvidia.host import Host, HostStep
from nodeagent.system import processes


def plugin_lacks_cdi(running: Kubelet) -> bool:
    """Whether a device plugin runs that has written no CDI specification since it started."""
    spec = running.machine.seen(PLUGIN_SPEC)
    written = spec.stat().st_mtime if spec.exists() else 0
    listeners = (grpc.listener(socket) for socket in running.nvidia_sockets())
    return any(written <= processes.started_at(pid) for pid in listeners if pid is not None)


def _unserved_variable(running: Kubelet, wishes: Wishes) -> Failure | None:
    """A device plugin that does not use CDI names GPUs in a variable, which runc ignores."""
    if not (wishes.may_edit and plugin_lacks_cdi(running)):  # A stranger's toolkit may have other ways.
        return None
    runtime = running.runtime()
    handlers = runtime.handlers if runtime else None
    if not handlers or handlers.default_is_nvidia:
        return None
    why = (
        f"the device plugin does not use CDI, and the default runtime, {handlers.default}, ignores its grants"
    )
    remedy = f"give that plugin the strategy cdi-cri, or set {KEY} to envvar"
    if handlers.nvidia and (wishes.runtime_class or not edits_containerd(wishes, running.startup)):
        why = f"{why}; only pods with a RuntimeClass for {handlers.nvidia} get a GPU, unless you {remedy}"
        return Failure(Cause.RUNTIME_MISMATCH, why, severity="warning")
    return Failure(Cause.RUNTIME_MISMATCH, f"{why}; {remedy}")


def _silence(running: Kubelet) -> Failure | None:
    """The failure of a plugin that misses two calls in a row.

    The silence is only reported, because the plugin is not the agent's to signal.
    """
    if not lookout.plugin_silence(running, lookout.LOOK_SECONDS, ALLOCATORS):
        return None
    return lookout.plugin_silence(running, lookout.LOOK_SECONDS, ALLOCATORS)


def _no_plugin_yet() -> Waiting:
    return Waiting(
        "waiting for a device plugin that somebody else runs", poll=5, seen=Seen(advertised_gpus=0)
    )


@dataclass(frozen=True, kw_only=True)
class GpusListed(HostStep):
    """With no allocator of the agent's, the node is ready once somebody else's plugin serves the GPUs."""

    id: str = "gpus-listed"
    summary: str = "GPUs in kubelet"
    milestone: Milestone = "ready"
    gpus: int
    nvml_seconds: float
    kubelet: KubeletSettings
    wishes: Wishes
    health: Health = field(default_factory=Health)
    role = "foreign-allocator"
    cause = Cause.DEVICE_PLUGIN_FAILED
    watches = (*UNITS, DEVICE_PLUGINS, REGISTRY)
    interval = 5
    checks_early = True

    def check(self, host: Host) -> Verdict:
        if not (running := kubelet.find()):
            return _no_plugin_yet()
        if failure := _silence(running):
            return held(failure)
        try:
            by_device_plugin = running.allocatable()
            listed = by_device_plugin or offers.published(host, running, DRA_DRIVER, self.kubelet)
        except Unreachable as error:
            return offers.api_is_down(error)
        if not listed:
            return _no_plugin_yet()
        verdict = offers.judge_count(host, listed, self.gpus, self.cause, self.nvml_seconds, self.health)
        if by_device_plugin and (mismatch := _unserved_variable(running, self.wishes)):
            outranks_count = mismatch.severity == "error" or isinstance(verdict, Fine)
            if outranks_count:
                return replace(held(mismatch, poll=5), seen=verdict.seen)
        return verdict
