"""What the outcome of starting a container depends on."""

from nodeagent.allocators.injection.fit import RUNTIME_UNITS
from nodeagent.kube import cri, kubelet
from nodeagent.kube.kubelet import Kubelet
from nodeagent.model import events
from nodeagent.nvidia.container import podfiles
from nodeagent.system import kernel

WATCHES = (
    *RUNTIME_UNITS,
    *podfiles.RUNTIME_FILES,
    *podfiles.CDI_DIRECTORIES,
    kubelet.DEVICE_PLUGINS,
    events.RUNTIME_ANSWERS,
    events.POD_FILES,
)


def circumstances(running: Kubelet, runtime: cri.Runtime) -> object:
    """A value that changes with the runtime, the plugin, the driver, and each file that a pod's GPU needs."""
    driver = kernel.load_id("nvidia") if kernel.has_loaded("nvidia") else None
    pod_files = podfiles.identities(running.machine, podfiles.runtime_programs(runtime))
    return runtime.pid, driver, pod_files, [podfiles.identity(path) for path in running.nvidia_sockets()]
