"""MIG through NVML, for the child process."""

import ctypes
from contextlib import suppress
from typing import Any

import pynvml

_MOST = 8  # Of instances, or of places for one.
_ATTRIBUTES = {
    "memory": "memorySizeMB",
    "multiprocessors": "multiprocessorCount",
    "slices.gi": "gpuInstanceSliceCount",
    "slices.ci": "computeInstanceSliceCount",
    "engines.copy": "sharedCopyEngineCount",
    "engines.decoder": "sharedDecoderCount",
    "engines.encoder": "sharedEncoderCount",
    "engines.jpeg": "sharedJpegCount",
    "engines.ofa": "sharedOfaCount",
}


def numbered(call: Any, owner: Any, count: int, *rest: int) -> list[Any]:
    """What `call` gives for each number below `count`. The numbering has gaps."""
    gaps = (pynvml.NVMLError_NotSupported, pynvml.NVMLError_InvalidArgument, pynvml.NVMLError_NotFound)
    found = []
    for number in range(count):
        with suppress(*gaps):
            found.append(call(owner, number, *rest))
    return found


def listed(call: Any, owner: Any, profile: int, kind: Any) -> list[Any]:
    items, count = (kind * _MOST)(), ctypes.c_uint(_MOST)
    call(owner, profile, items, ctypes.byref(count))
    return list(items[: count.value])


def instance_profiles(gpu: Any) -> list[Any]:
    return numbered(pynvml.nvmlDeviceGetGpuInstanceProfileInfo, gpu, pynvml.NVML_GPU_INSTANCE_PROFILE_COUNT)


def _name(profile: Any) -> str:
    return str(profile.name).removeprefix("MIG ")


def instances(gpu: Any) -> list[tuple[Any, Any]]:
    return [
        (profile, instance)
        for profile in instance_profiles(gpu)
        for instance in listed(pynvml.nvmlDeviceGetGpuInstances, gpu, profile.id, pynvml.c_nvmlGpuInstance_t)
    ]


def profiles(gpu: Any) -> list[dict[str, Any]]:
    call, kind = pynvml.nvmlDeviceGetGpuInstancePossiblePlacements, pynvml.c_nvmlGpuInstancePlacement_t
    return [
        {
            "name": _name(profile),
            "id": profile.id,
            "most": profile.instanceCount,
            "places": [(place.start, place.size) for place in listed(call, gpu, profile.id, kind)],
        }
        for profile in instance_profiles(gpu)
    ]


def slices(gpu: Any) -> list[dict[str, Any]]:
    """One for each compute instance, and one with no UUID for each GPU instance that has none."""
    names = {pynvml.nvmlGpuInstanceGetInfo(each).id: _name(profile) for profile, each in instances(gpu)}
    found, used = [], set()
    for device in numbered(
        pynvml.nvmlDeviceGetMigDeviceHandleByIndex, gpu, pynvml.nvmlDeviceGetMaxMigDeviceCount(gpu)
    ):
        told = pynvml.nvmlDeviceGetAttributes(device)
        used.add(instance := pynvml.nvmlDeviceGetGpuInstanceId(device))
        profile = names.get(instance, "unknown")
        if told.computeInstanceSliceCount != told.gpuInstanceSliceCount:
            profile = f"{told.computeInstanceSliceCount}c.{profile}"
        found.append(
            {
                "profile": profile,
                "uuid": pynvml.nvmlDeviceGetUUID(device),
                "attributes": {key: getattr(told, field) for key, field in _ATTRIBUTES.items()},
            }
        )
    return found + [{"profile": name} for number, name in names.items() if number not in used]
