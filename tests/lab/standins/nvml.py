"""Finds the GPUs through whichever libnvidia-ml.so.1 is installed, as NVIDIA's programs do."""

import ctypes
import sys
from pathlib import Path
from typing import NamedTuple


class Mig(NamedTuple):
    index: str
    minor: int
    uuid: str
    profile: str
    memory: int
    profile_id: int
    start: int
    caps: list[str]


class Gpu(NamedTuple):
    index: int
    minor: int
    uuid: str
    name: str
    memory: int
    fabric_state: int
    mig_mode: bool
    migs: list[Mig]


Device = Gpu | Mig


def usable(gpus: list[Gpu]) -> list[Device]:
    """A GPU in MIG mode counts only through its MIG devices."""
    return [device for gpu in gpus for device in (gpu.migs if gpu.mig_mode else [gpu])]


def cap_node(minor: int, instance: str) -> str:
    access = Path(f"/proc/driver/nvidia/capabilities/gpu{minor}/mig/{instance}/access")
    return f"/dev/nvidia-caps/nvidia-cap{access.read_text().split()[1]}"


def discover() -> tuple[str, list[Gpu]]:
    """The driver's version and its GPUs; exits 1 if NVML does not work. The session stays open."""
    try:
        library = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        sys.exit("failed to initialize NVML: ERROR_LIBRARY_NOT_FOUND")
    library.nvmlErrorString.restype = ctypes.c_char_p
    if code := library.nvmlInit_v2():
        sys.exit(f"failed to initialize NVML: {library.nvmlErrorString(code).decode()}")

    def text(function, *arguments) -> str:
        buffer = ctypes.create_string_buffer(96)
        function(*arguments, buffer, len(buffer))
        return buffer.value.decode()

    def number(function, *arguments) -> int:
        out = (ctypes.c_uint64 * 3)()
        function(*arguments, out)
        return out[0]

    def words(function, *arguments) -> list[int]:
        out = (ctypes.c_uint32 * 8)()
        function(*arguments, out)
        return list(out)

    def mig(index: str, parent: ctypes.c_void_p, handle: ctypes.c_void_p) -> Mig:
        minor = number(library.nvmlDeviceGetMinorNumber, parent)
        gi = number(library.nvmlDeviceGetGpuInstanceId, handle)
        ci = number(library.nvmlDeviceGetComputeInstanceId, handle)
        instance = ctypes.c_void_p(number(library.nvmlDeviceGetGpuInstanceById, parent, gi))
        profile_id, start = words(library.nvmlGpuInstanceGetInfo, instance)[3:5]
        return Mig(
            index,
            minor,
            text(library.nvmlDeviceGetUUID, handle),
            text(library.nvmlDeviceGetName, handle).split()[-1],
            number(library.nvmlDeviceGetMemoryInfo, handle),
            profile_id,
            start,
            [cap_node(minor, f"gi{gi}"), cap_node(minor, f"gi{gi}/ci{ci}")],
        )

    def gpu(index: int) -> Gpu:
        handle = ctypes.c_void_p()
        if code := library.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle)):
            reason = library.nvmlErrorString(code).decode()
            sys.exit(f"error getting device handle for index '{index}': {reason}")
        slots = number(library.nvmlDeviceGetMaxMigDeviceCount, handle)
        migs = [number(library.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot) for slot in range(slots)]
        return Gpu(
            index,
            number(library.nvmlDeviceGetMinorNumber, handle),
            text(library.nvmlDeviceGetUUID, handle),
            text(library.nvmlDeviceGetName, handle),
            number(library.nvmlDeviceGetMemoryInfo, handle),
            words(library.nvmlDeviceGetGpuFabricInfo, handle)[6] & 0xFF,
            slots > 0,
            [mig(f"{index}:{n}", handle, ctypes.c_void_p(found)) for n, found in enumerate(migs) if found],
        )

    count = number(library.nvmlDeviceGetCount_v2)
    return text(library.nvmlSystemGetDriverVersion), [gpu(index) for index in range(count)]
