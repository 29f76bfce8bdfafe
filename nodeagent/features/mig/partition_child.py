"""Changes the MIG layout through NVML in a process of its own, and prints one JSON object."""

import ctypes
import json
import os
import sys
from typing import Any

import pynvml

from nodeagent.nvidia.nvml.child import address_of
from nodeagent.nvidia.nvml.slices import instance_profiles, instances, listed, numbered

_SHARED_ENGINES = 0
# The compute instance profile that fills a GPU instance of so many slices.
_WHOLE = {1: 0, 2: 1, 3: 2, 4: 3, 6: 6, 7: 4, 8: 5}


def clear(gpu: Any) -> None:
    """Destroy each of a GPU's instances, after the compute instances in it."""
    describe = pynvml.nvmlGpuInstanceGetComputeInstanceProfileInfo
    kind = pynvml.c_nvmlComputeInstance_t
    for _, instance in instances(gpu):
        profiles = numbered(describe, instance, pynvml.NVML_COMPUTE_INSTANCE_PROFILE_COUNT, _SHARED_ENGINES)
        for profile in profiles:
            for compute in listed(pynvml.nvmlGpuInstanceGetComputeInstances, instance, profile.id, kind):
                pynvml.nvmlComputeInstanceDestroy(compute)
        pynvml.nvmlGpuInstanceDestroy(instance)


def create(gpu: Any, profile_id: int, start: int, size: int) -> None:
    """Create a GPU instance in the given place, with one compute instance that fills it."""
    place = pynvml.c_nvmlGpuInstancePlacement_t(start, size)
    instance = pynvml.nvmlDeviceCreateGpuInstanceWithPlacement(gpu, profile_id, ctypes.byref(place))
    count = next(profile.sliceCount for profile in instance_profiles(gpu) if profile.id == profile_id)
    whole = pynvml.nvmlGpuInstanceGetComputeInstanceProfileInfo(instance, _WHOLE[count], _SHARED_ENGINES)
    pynvml.nvmlGpuInstanceCreateComputeInstance(instance, whole.id)


def partition(changes: dict[str, list[list[int]] | None]) -> dict[str, Any]:
    """Give each GPU, named by UUID, its instances, or turn MIG off for None. Returns NVML's error, if any.

    A GPU whose new mode stays pending gets no instances. The next survey shows that.
    """
    where = "nvmlInit"
    try:
        pynvml.nvmlInit()
        for uuid, places in changes.items():
            gpu = pynvml.nvmlDeviceGetHandleByUUID(uuid)
            wanted = int(places is not None)
            address = address_of(gpu)
            current, pending = pynvml.nvmlDeviceGetMigMode(gpu)
            if current:
                where = f"destroying the instances of {address}"
                clear(gpu)
            if (current, pending) != (wanted, wanted):
                where = f"setting the MIG mode of {address}"
                pynvml.nvmlDeviceSetMigMode(gpu, wanted)
                gpu = pynvml.nvmlDeviceGetHandleByUUID(uuid)  # The change may have reset the GPU.
            current, _ = pynvml.nvmlDeviceGetMigMode(gpu)
            if current:
                where = f"creating an instance on {address}"
                for profile_id, start, size in places or []:
                    create(gpu, profile_id, start, size)
        return {}
    except pynvml.NVMLError as error:
        return {"error": error.value, "text": f"{where} returned {error.value} ({error})"}


if __name__ == "__main__":
    print(json.dumps(partition(json.loads(sys.argv[1]))), flush=True)
    os._exit(0)  # The library's exit handlers can hang too.
