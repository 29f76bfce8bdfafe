"""Which devices each pod holds, through a device plugin or a DRA claim."""

from nodeagent.kube import grpc
from nodeagent.kube.kubelet import DRA_DRIVER_NAME, Kubelet
from nodeagent.model.errors import Cause, Failure

_SECONDS = 2

# Field numbers in kubelet's pod resources API.
_PODS = 1  # ListPodResourcesResponse.pod_resources
_POD_NAME = 1  # PodResources.name
_POD_NAMESPACE = 2  # PodResources.namespace
_GRANTS = (3, 2)  # PodResources.containers.devices
_RESOURCE_NAME = 1  # ContainerDevices.resource_name
_DEVICE_IDS = 2  # ContainerDevices.device_ids
_CLAIMS = (3, 5, 4)  # PodResources.containers.dynamic_resources.claim_resources
_DRIVER_NAME = 2  # ClaimResource.driver_name
_DEVICE_NAME = 4  # ClaimResource.device_name


def _devices(pod: bytes) -> set[str]:
    names = set()
    for grant in grpc.fields(pod, *_GRANTS):
        if grpc.text(grant, _RESOURCE_NAME).startswith("nvidia.com/"):
            names |= {each.decode(errors="replace") for each in grpc.fields(grant, _DEVICE_IDS)}
    for claim in grpc.fields(pod, *_CLAIMS):
        if grpc.text(claim, _DRIVER_NAME) == DRA_DRIVER_NAME:
            names.add(grpc.text(claim, _DEVICE_NAME))
    return names


def of_pods(running: Kubelet) -> dict[str, set[str]]:
    """Each pod that has a GPU, with its devices as the allocator names them. Raises Failure with no answer.

    A pod has no names if kubelet does not list them, as for an init container's grant.
    """
    socket = running.machine.file(running.root / "pod-resources/kubelet.sock")
    try:
        answer = grpc.call(socket, "/v1.PodResourcesLister/List", seconds=_SECONDS)
        named = {
            f"{grpc.text(pod, _POD_NAMESPACE)}/{grpc.text(pod, _POD_NAME)}": _devices(pod)
            for pod in grpc.fields(answer, _PODS)
        }
    except grpc.CallFailed as error:
        raise Failure(Cause.KUBELET_DOWN, str(error), transient=True) from None
    return {pod: named.get(pod, set()) for pod in running.pods_with_gpus()}
