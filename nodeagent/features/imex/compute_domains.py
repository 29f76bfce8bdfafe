"""The compute-domain plugin, with which the cluster runs one IMEX daemon for each job."""

import os
import time
from dataclasses import dataclass

from nodeagent.allocators import exclusive
from nodeagent.allocators.dra import DraPluginServes
from nodeagent.allocators.offers import TRUST_SECONDS, api_is_down
from nodeagent.allocators.running_plugin import RunningPlugin
from nodeagent.config.schema import ComputeDomains
from nodeagent.engine.memory import Memory
from nodeagent.engine.step import Fine, Verdict, held
from nodeagent.features.imex import channel
from nodeagent.kube import kubeapi, kubelet
from nodeagent.kube.kubeconfig import Kubeconfig, Unreachable
from nodeagent.kube.kubelet import Kubelet
from nodeagent.kube.plugins import TEMPLATES, Plugin
from nodeagent.model import events
from nodeagent.model.errors import Cause, Failure
from nodeagent.nvidia.host import Host
from nodeagent.system import device_nodes
from nodeagent.system.units import systemd

COMPUTE_DOMAINS = Plugin(
    "compute-domain plugin",
    "dra-driver-nvidia-compute-domain",
    "compute-domain-kubelet-plugin",
    Cause.COMPUTE_DOMAINS_FAILED,
    "compute-domain.nvidia.com",
    ("compute-domain-daemon-config.tmpl.cfg",),
)


class _Credential(Memory):
    """The kubeconfig that last worked."""

    def __init__(self) -> None:
        self.written_at: int | None = None
        self.trusted_until = 0.0

    def start_over(self) -> None:
        self.written_at = None


@dataclass(frozen=True, kw_only=True)
class ComputeDomainsServe(DraPluginServes):
    id: str = "compute-domains"
    summary: str = "compute domains"
    options: ComputeDomains
    plugin = COMPUTE_DOMAINS
    cause = Cause.COMPUTE_DOMAINS_FAILED
    watches = (
        COMPUTE_DOMAINS.unit,
        *kubelet.UNITS,
        kubelet.REGISTRY,
        str(systemd.drop_in(COMPUTE_DOMAINS.unit)),
        events.PLUGINS_ANSWER,
    )

    def settings(self, host: Host, running: Kubelet) -> str:
        command = self.command(running, self.options.kubeconfig, f"--namespace={self.options.namespace}")
        # So that a renewed credential restarts the plugin, which reads the file once.
        stamp = f"# The kubeconfig is from {os.stat(self.options.kubeconfig).st_mtime:.0f}."
        return f"{stamp}\n{command}\nBindReadOnlyPaths=-{TEMPLATES}:/templates"

    def check(self, host: Host) -> Verdict:
        if not device_nodes.major_of(channel.IMEX_CHANNELS):
            why = f"/proc/devices has no {channel.IMEX_CHANNELS}, so the compute-domain plugin is not started"
            raise Failure(Cause.NO_IMEX_CHANNELS, why, severity="warning")
        path = self.options.kubeconfig
        if not os.path.isfile(path):
            why = f"there is no {path}, and kubelet's credential may not read ComputeDomains"
            return held(Failure(Cause.DRA_CREDENTIAL_FAILED, why))
        if running := kubelet.find():
            exclusive.refuse_foreign(running, self.plugin)
        try:
            self._try_credential(host)
        except Unreachable as error:
            return api_is_down(error)
        except Failure as failure:
            return held(failure, poll=30)
        return super().check(host)

    def _try_credential(self, host: Host) -> None:
        """Raise unless the plugin's kubeconfig can list ComputeDomains.

        Without the right or the kind, the plugin would wait in silence. A token also expires.
        """
        written_at = os.stat(self.options.kubeconfig).st_mtime_ns
        now = time.monotonic()
        credential = host.memory(_Credential)
        if credential.written_at == written_at and now <= credential.trusted_until:
            return
        path = "/apis/resource.nvidia.com/v1beta1/computedomains"
        if kubeapi.request(Kubeconfig(self.options.kubeconfig), "GET", path, limit="1") is None:
            raise Failure(self.cause, "the cluster has no ComputeDomain kind; install NVIDIA's controller")
        credential.written_at = written_at
        credential.trusted_until = now + TRUST_SECONDS

    def judge(self, own: RunningPlugin, listed: set[str]) -> Verdict:
        return Fine(f"it publishes {', '.join(sorted(listed)[:4])}")
