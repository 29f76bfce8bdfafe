"""Who holds each GPU. Where that cannot be told, a GPU counts as held."""

import os
import re
from collections.abc import Mapping, Sequence

from nodeagent.kube import holdings, kubelet
from nodeagent.model.errors import Failure
from nodeagent.model.gpus import Gpu, Survey
from nodeagent.system import files, processes

Holders = dict[str, str]  # Who holds a GPU, in words, by the GPU's address.

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_CLAIMED = re.compile(r"gpu-([0-9]+)(-.*)?")


def _behind(name: str, gpus: Sequence[Gpu]) -> Sequence[Gpu]:
    """The GPUs that an allocator's name for a device may mean."""
    if _UUID.search(name):  # A time-slice's name goes on after the UUID.
        return [gpu for gpu in gpus if name.startswith((gpu.uuid, *gpu.devices))]
    if claimed := _CLAIMED.fullmatch(name):
        # The DRA driver has numbered GPUs by their minor in some releases, and by their index in others.
        number = int(claimed[1])
        return [gpu for index, gpu in enumerate(gpus) if number in (gpu.minor, index)]
    return gpus


def from_holdings(pods: Mapping[str, set[str]], survey: Survey) -> Holders:
    """Map the pods' devices to GPUs. A pod whose devices have no names may hold any."""
    gpus = sorted((*survey.gpus, *survey.ignored), key=lambda gpu: gpu.address)
    return {
        gpu.address: f"pod {pod}"
        for pod, names in pods.items()
        for name in names or {""}
        for gpu in _behind(name, gpus)
    }


def _is_in_pod(pid: int) -> bool:
    """Unlike `processes.pod_of`, this also knows a static pod, whose uid has another form."""
    has_pods_hosts = "/etc-hosts /etc/hosts " in (files.read(f"/proc/{pid}/mountinfo") or "")
    return has_pods_hosts or "kubepods" in (files.read(f"/proc/{pid}/cgroup") or "")


def _from_containers(survey: Survey) -> Holders:
    """Containers outlive their kubelet. One that has a GPU's device node holds that GPU."""
    found: Holders = {}
    for pid in map(int, filter(str.isdigit, files.listing("/proc") or [])):
        if _is_in_pod(pid):
            pod = processes.pod_of(pid) or processes.describe(pid)
            nodes = {gpu.address: f"/proc/{pid}/root/dev/nvidia{gpu.minor}" for gpu in survey.gpus}
            found |= {address: pod for address, node in nodes.items() if os.path.exists(node)}
    return found


def _from_kubelet(running: kubelet.Kubelet, survey: Survey) -> Holders:
    try:
        found = from_holdings(holdings.of_pods(running), survey)
        # A pod's init container may hold more GPUs than kubelet lists for the pod.
        rest = [gpu for gpu in survey.gpus if gpu.address not in found] if found else []
        if rest and (pods := running.pods_with_gpus(devices=_devices(rest), claims=None)):
            found |= {gpu.address: f"pod {pods[0]}" for gpu in rest}
    except Failure:
        return _from_containers(survey)
    return found


def _devices(gpus: Sequence[Gpu]) -> set[str]:
    return {name for gpu in gpus for name in gpu.devices}


def before_test(survey: Survey) -> Holders:
    """The GPUs that a pod has been given, or on which any process computes."""
    running = kubelet.find()
    by_pods = _from_kubelet(running, survey) if running else _from_containers(survey)
    return {
        gpu.address: processes.describe(gpu.processes[0]) for gpu in survey.gpus if gpu.processes
    } | by_pods


def during_test(survey: Survey) -> Holders:
    """The GPUs that pods hold now. Only a running kubelet can have admitted a new one."""
    running = kubelet.find()
    return _from_kubelet(running, survey) if running else {}
