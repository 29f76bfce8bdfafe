"""The only code that loads NVIDIA's libraries. It runs as a child, and prints one JSON object.

A call can hang on a sick GPU, a loaded library outlives an upgrade, and an open handle blocks an unload.
"""

import ctypes
import json
import os
import sys
from collections.abc import Callable
from typing import Any

import pynvml

_UNSUPPORTED = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)


def _optional(call: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        if error.value in (*_UNSUPPORTED, pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH):
            return None
        raise


def _fabric(handle: Any) -> tuple[int, int]:
    for call, info in (
        (pynvml.nvmlDeviceGetGpuFabricInfoV, pynvml.c_nvmlGpuFabricInfoV_t()),
        (pynvml.nvmlDeviceGetGpuFabricInfo, pynvml.c_nvmlGpuFabricInfo_t()),
    ):
        if _optional(call, handle, ctypes.byref(info)) is not None:
            return int(info.state), int(info.status)
    return 0, 0


def _licensed(handle: Any) -> bool:
    """True too where no licence is needed."""
    grid = _optional(pynvml.nvmlDeviceGetGridLicensableFeatures, handle)
    if not grid or not grid.isGridLicenseSupported:
        return True
    features = grid.gridLicensableFeatures[: grid.licensableFeaturesCount]
    return any(feature.featureEnabled and feature.featureState for feature in features)


def _gpu(handle: Any, persist: bool) -> dict[str, Any]:
    if persist and _optional(pynvml.nvmlDeviceGetPersistenceMode, handle) == 0:
        pynvml.nvmlDeviceSetPersistenceMode(handle, 1)
    state, status = _fabric(handle)
    return {
        "address": pynvml.nvmlDeviceGetPciInfo(handle).busId.lower()[-12:],
        "minor": pynvml.nvmlDeviceGetMinorNumber(handle),
        "persistent": _optional(pynvml.nvmlDeviceGetPersistenceMode, handle) != 0,
        "mig": (_optional(pynvml.nvmlDeviceGetMigMode, handle) or [0])[0] == 1,
        "fabric_state": state,
        "fabric_status": status,
        "licensed": _licensed(handle),
    }


def survey(persist: bool) -> dict[str, Any]:
    where = "nvmlInit"
    try:
        pynvml.nvmlInit()
        version, gpus = pynvml.nvmlSystemGetDriverVersion(), []
        for index in range(pynvml.nvmlDeviceGetCount()):
            where = f"GPU {index}"
            gpus.append(_gpu(pynvml.nvmlDeviceGetHandleByIndex(index), persist))
        return {"version": version, "gpus": gpus}
    except pynvml.NVMLError as error:
        return {"error": error.value, "text": f"{where} returned {error.value} ({error})"}


def cuda() -> dict[str, Any]:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        return {"error": -1, "text": str(error)}
    code, name = library.cuInit(0), ctypes.c_char_p()
    if code:
        library.cuGetErrorName(code, ctypes.byref(name))
    return {"error": code, "text": f"cuInit returned {code} ({(name.value or b'unknown').decode()})"}


if __name__ == "__main__":
    print(json.dumps(cuda() if sys.argv[1] == "cuda" else survey(sys.argv[1] == "persist")), flush=True)
    os._exit(0)  # The libraries' exit handlers can hang too.
