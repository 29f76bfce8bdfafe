"""Asks NVML in a process of its own, and prints one JSON object.

A call can hang on a sick GPU, a loaded library outlives an upgrade, and an open handle blocks an unload.
"""

import ctypes
import json
import os
import sys
import uuid
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import pynvml

from nodeagent.nvidia.nvml import slices

_UNSUPPORTED = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
_LOST = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
_RECOVERY_ACTION = 230


def _optional(call: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return call(*arguments)
    except pynvml.NVMLLibraryMismatchError:  # What a few calls raise for a function that the driver lacks.
        return None
    except pynvml.NVMLError as error:
        if error.value in (*_UNSUPPORTED, pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH):
            return None
        raise


def address_of(handle: Any) -> str:
    return str(pynvml.nvmlDeviceGetPciInfo(handle).busId.lower()[-12:])


def _fabric(handle: Any) -> dict[str, Any]:
    for call, info in (
        (pynvml.nvmlDeviceGetGpuFabricInfoV, pynvml.c_nvmlGpuFabricInfoV_t()),
        (pynvml.nvmlDeviceGetGpuFabricInfo, pynvml.c_nvmlGpuFabricInfo_t()),
    ):
        if _optional(call, handle, ctypes.byref(info)) is not None:
            # Read by offset, because older bindings make it a string, which ends at its first zero.
            field = type(info).clusterUuid
            cluster = bytes(info)[field.offset : field.offset + field.size]
            joined = any(cluster) and info.state == pynvml.NVML_GPU_FABRIC_STATE_COMPLETED and not info.status
            clique = f"{uuid.UUID(bytes=cluster)}.{info.cliqueId}" if joined else None
            return {"fabric_state": info.state, "fabric_status": info.status, "clique": clique}
    return {"fabric_state": 0, "fabric_status": 0}


def _mig(handle: Any) -> dict[str, Any]:
    if not (modes := _optional(pynvml.nvmlDeviceGetMigMode, handle)):
        return {"mig": None}
    return {
        "mig": modes[0] == 1,
        "mig_pending": modes[1] == 1,
        "profiles": _optional(slices.profiles, handle) or [],
        "slices": slices.slices(handle) if modes[0] else [],
    }


def _licensed(handle: Any) -> bool:
    """True too where no licence is needed."""
    grid = _optional(pynvml.nvmlDeviceGetGridLicensableFeatures, handle)
    if not grid or not grid.isGridLicenseSupported:
        return True
    features = grid.gridLicensableFeatures[: grid.licensableFeaturesCount]
    return any(feature.featureEnabled and feature.featureState for feature in features)


def _wear(handle: Any) -> dict[str, Any]:
    """Which of these a GPU can tell depends on its generation, its mode and the caller."""
    wear: dict[str, Any] = {}
    with suppress(pynvml.NVMLError):
        _, _, pending, failed = pynvml.nvmlDeviceGetRemappedRows(handle)
        wear |= {"repair_pending": bool(pending), "remap_failed": bool(failed)}
    with suppress(pynvml.NVMLError):
        wear.setdefault("repair_pending", bool(pynvml.nvmlDeviceGetRetiredPagesPendingStatus(handle)))
    with suppress(pynvml.NVMLError):
        kind, counter = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
        wear["uncorrected"] = pynvml.nvmlDeviceGetTotalEccErrors(handle, kind, counter)
    with suppress(pynvml.NVMLError):
        [field] = pynvml.nvmlDeviceGetFieldValues(handle, [_RECOVERY_ACTION])
        wear["recovery"] = None if field.nvmlReturn else field.value.uiVal
    return wear


def _has_corrupt_inforom(handle: Any) -> bool:
    try:
        pynvml.nvmlDeviceValidateInforom(handle)
    except pynvml.NVMLError as error:
        return bool(error.value == pynvml.NVML_ERROR_CORRUPTED_INFOROM)
    return False


def vitals(handle: Any) -> dict[str, Any]:
    """What can change with no event, and is cheap enough to ask every few seconds."""
    return {
        "address": address_of(handle),
        "persistent": _optional(pynvml.nvmlDeviceGetPersistenceMode, handle) != 0,
        "licensed": _licensed(handle),
        "wear": _wear(handle),
        **_fabric(handle),
    }


def _gpu(handle: Any, persist: bool) -> dict[str, Any]:
    if persist and _optional(pynvml.nvmlDeviceGetPersistenceMode, handle) == 0:
        pynvml.nvmlDeviceSetPersistenceMode(handle, 1)
    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
    gpu = vitals(handle)
    gpu["wear"]["inforom_corrupt"] = _has_corrupt_inforom(handle)
    return gpu | {
        "minor": pynvml.nvmlDeviceGetMinorNumber(handle),
        "uuid": pynvml.nvmlDeviceGetUUID(handle),
        "name": pynvml.nvmlDeviceGetName(handle),
        "memory_mib": memory.total >> 20 if memory else 0,
        "capability": pynvml.nvmlDeviceGetCudaComputeCapability(handle),
        "processes": [
            each.pid for each in _optional(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or []
        ],
        **_mig(handle),
    }


def survey(persist: bool, ignored: Collection[str] = ()) -> dict[str, Any]:
    """The GPUs at the `ignored` addresses are listed apart, are not changed, and cannot fail the survey."""
    where = "nvmlInit"
    try:
        pynvml.nvmlInit()
        version, gpus, lost, apart = pynvml.nvmlSystemGetDriverVersion(), [], [], []
        for index in range(pynvml.nvmlDeviceGetCount()):
            where, handle = f"GPU {index}", None
            try:
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                if address_of(handle) in ignored:
                    with suppress(pynvml.NVMLError):
                        apart.append(_gpu(handle, persist=False))
                else:
                    gpus.append(_gpu(handle, persist))
            except pynvml.NVMLError as error:
                # For a GPU that has left the bus, drivers also refuse the handle with "Unknown Error".
                if error.value not in _LOST and (handle or error.value != pynvml.NVML_ERROR_UNKNOWN):
                    raise
                lost.append(f"{where} returned {error.value} ({error})")
        return {
            "version": version,
            "gpus": gpus,
            "lost": lost,
            "ignored": apart,
            "cuda": _optional(pynvml.nvmlSystemGetCudaDriverVersion) or 0,
        }
    except pynvml.NVMLError as error:
        return {"error": error.value, "text": f"{where} returned {error.value} ({error})"}


if __name__ == "__main__":
    questions: dict[str, Callable[[], object]] = {
        "survey": lambda: survey(persist=False, ignored=sys.argv[2:]),
        "persist": lambda: survey(persist=True, ignored=sys.argv[2:]),
    }
    print(json.dumps(questions[sys.argv[1]]()), flush=True)
    os._exit(0)  # The libraries' exit handlers can hang too.
