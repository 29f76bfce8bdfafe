"""MIG through NVML, for the child process."""

import ctypes
from contextlib import suppress
from typing import Any

import pynvml

_MOST = 8  # Of instances, or of places for one.
_SHARED_ENGINES = 0
# The compute instance profile that fills a GPU instance of so many slices.
_WHOLE = {1: 0, 2: 1, 3: 2, 4: 3, 6: 6, 7: 4, 8: 5}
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


def _each(call: Any, owner: Any, count: int, *rest: int) -> list[Any]:
    """What `call` gives for each number below `count`. The numbering has gaps."""
    gaps = (pynvml.NVMLError_NotSupported, pynvml.NVMLError_InvalidArgument, pynvml.NVMLError_NotFound)
    found = []
    for number in range(count):
        with suppress(*gaps):
            found.append(call(owner, number, *rest))
    return found


def _listed(call: Any, owner: Any, profile: int, kind: Any) -> list[Any]:
    items, count = (kind * _MOST)(), ctypes.c_uint(_MOST)
    call(owner, profile, items, ctypes.byref(count))
    return list(items[: count.value])


def _profiles(gpu: Any) -> list[Any]:
    return _each(pynvml.nvmlDeviceGetGpuInstanceProfileInfo, gpu, pynvml.NVML_GPU_INSTANCE_PROFILE_COUNT)


def _name(profile: Any) -> str:
    return str(profile.name).removeprefix("MIG ")


def _instances(gpu: Any) -> list[tuple[Any, Any]]:
    return [
        (profile, instance)
        for profile in _profiles(gpu)
        for instance in _listed(pynvml.nvmlDeviceGetGpuInstances, gpu, profile.id, pynvml.c_nvmlGpuInstance_t)
    ]


def profiles(gpu: Any) -> list[dict[str, Any]]:
    call, kind = pynvml.nvmlDeviceGetGpuInstancePossiblePlacements, pynvml.c_nvmlGpuInstancePlacement_t
    return [
        {
            "name": _name(profile),
            "id": profile.id,
            "most": profile.instanceCount,
            "places": [(place.start, place.size) for place in _listed(call, gpu, profile.id, kind)],
        }
        for profile in _profiles(gpu)
    ]


def slices(gpu: Any) -> list[dict[str, Any]]:
    """One for each compute instance, and one with no UUID for each GPU instance that has none."""
    names = {pynvml.nvmlGpuInstanceGetInfo(each).id: _name(profile) for profile, each in _instances(gpu)}
    found, used = [], set()
    for device in _each(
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


def clear(gpu: Any) -> None:
    describe, kind = pynvml.nvmlGpuInstanceGetComputeInstanceProfileInfo, pynvml.c_nvmlComputeInstance_t
    for _, instance in _instances(gpu):
        for profile in _each(describe, instance, pynvml.NVML_COMPUTE_INSTANCE_PROFILE_COUNT, _SHARED_ENGINES):
            for compute in _listed(pynvml.nvmlGpuInstanceGetComputeInstances, instance, profile.id, kind):
                pynvml.nvmlComputeInstanceDestroy(compute)
        pynvml.nvmlGpuInstanceDestroy(instance)


def create(gpu: Any, profile_id: int, start: int, size: int) -> None:
    place = pynvml.c_nvmlGpuInstancePlacement_t(start, size)
    instance = pynvml.nvmlDeviceCreateGpuInstanceWithPlacement(gpu, profile_id, ctypes.byref(place))
    count = next(profile.sliceCount for profile in _profiles(gpu) if profile.id == profile_id)
    whole = pynvml.nvmlGpuInstanceGetComputeInstanceProfileInfo(instance, _WHOLE[count], _SHARED_ENGINES)
    pynvml.nvmlGpuInstanceCreateComputeInstance(instance, whole.id)
