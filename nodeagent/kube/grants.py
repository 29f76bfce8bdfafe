"""What an allocator adds to a container so that it gets a GPU."""

from dataclasses import dataclass, field
from pathlib import Path

from nodeagent.kube import grpc

VARIABLE = "NVIDIA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Grant:
    variables: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)
    # These two stay protobuf messages, which the device plugin API and CRI lay out alike.
    mounts: tuple[bytes, ...] = ()
    devices: tuple[bytes, ...] = ()
    cdi_devices: tuple[str, ...] = ()
    handler: str = ""  # The runtime that the pod must ask for by a RuntimeClass, if any.


def parse(answer: bytes) -> Grant:
    """Reads a device plugin's AllocateResponse for one container. Raises `grpc.CallFailed`."""

    # Field 1 is the container's response. A map's entry has its key in field 1 and its value in field 2.
    def mapping(number: int) -> dict[str, str]:
        return {grpc.text(entry, 1): grpc.text(entry, 2) for entry in grpc.fields(answer, 1, number)}

    return Grant(
        variables=mapping(1),
        mounts=tuple(grpc.fields(answer, 1, 2)),
        devices=tuple(grpc.fields(answer, 1, 3)),
        annotations=mapping(4),
        cdi_devices=tuple(grpc.text(entry, 1) for entry in grpc.fields(answer, 1, 5)),
    )


def from_plugin(socket: Path, device: str) -> Grant:
    """Asks NVIDIA's device plugin as kubelet would. That plugin keeps no record, so nothing is used up."""
    request = grpc.field(1, grpc.field(1, device))  # container_requests.devices_ids
    return parse(grpc.call(socket, "/v1beta1.DevicePlugin/Allocate", request, seconds=30))
