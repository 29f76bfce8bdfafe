"""Reads a GPU's slices and their profiles through NVML, for the child process."""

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
    """The items that `call` writes into an array of `kind`, for one profile."""
    items = (kind * _MOST)()
    count = ctypes.c_uint(_MOST)
    call(owner, profile, items, ctypes.byref(count))
    return list(items[: count.value])


def instance_profiles(gpu: Any) -> list[Any]:
    return numbered(pynvml.nvmlDeviceGetGpuInstanceProfileInfo, gpu, pynvml.NVML_GPU_INSTANCE_PROFILE_COUNT)


def _name(profile: Any) -> str:
    return str(profile.name).removeprefix("MIG ")


def instances(gpu: Any) -> list[tuple[Any, Any]]:
    """Each GPU instance, as a pair of its profile and its handle."""
    return [
        (profile, instance)
        for profile in instance_profiles(gpu)
        for instance in listed(pynvml.nvmlDeviceGetGpuInstances, gpu, profile.id, pynvml.c_nvmlGpuInstance_t)
    ]


def profiles(gpu: Any) -> list[dict[str, Any]]:
    """Each profile that the GPU offers, with the places where an instance of it can go."""
    call = pynvml.nvmlDeviceGetGpuInstancePossiblePlacements
    kind = pynvml.c_nvmlGpuInstancePlacement_t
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
    """A GPU's slices: one for each compute instance, and one with no UUID for each empty GPU instance."""
    names = {pynvml.nvmlGpuInstanceGetInfo(each).id: _name(profile) for profile, each in instances(gpu)}
    found = []
    used = set()
    most = pynvml.nvmlDeviceGetMaxMigDeviceCount(gpu)
    for device in numbered(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, gpu, most):
        attributes = pynvml.nvmlDeviceGetAttributes(device)
        instance = pynvml.nvmlDeviceGetGpuInstanceId(device)
        used.add(instance)
        profile = names.get(instance, "unknown")
        if attributes.computeInstanceSliceCount != attributes.gpuInstanceSliceCount:
            profile = f"{attributes.computeInstanceSliceCount}c.{profile}"
        found.append(
            {
                "profile": profile,
                "uuid": pynvml.nvmlDeviceGetUUID(device),
                "attributes": {key: getattr(attributes, field) for key, field in _ATTRIBUTES.items()},
            }
        )
    return found + [{"profile": name} for number, name in names.items() if number not in used]
