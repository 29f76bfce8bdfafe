"""Finds the GPUs through whichever libnvidia-ml.so.1 is installed, as NVIDIA's programs do."""

import ctypes
import sys
from typing import NamedTuple


class Gpu(NamedTuple):
    index: int
    minor: int
    uuid: str
    name: str
    memory: int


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

    def gpu(index: int) -> Gpu:
        handle = ctypes.c_void_p(number(library.nvmlDeviceGetHandleByIndex_v2, index))
        return Gpu(
            index,
            number(library.nvmlDeviceGetMinorNumber, handle),
            text(library.nvmlDeviceGetUUID, handle),
            text(library.nvmlDeviceGetName, handle),
            number(library.nvmlDeviceGetMemoryInfo, handle),
        )

    count = number(library.nvmlDeviceGetCount_v2)
    return text(library.nvmlSystemGetDriverVersion), [gpu(index) for index in range(count)]
