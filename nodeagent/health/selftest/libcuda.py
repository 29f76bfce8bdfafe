"""The calls of libcuda that the self-test makes, with the names and types that cuda.h gives them."""

import ctypes
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

OUT_OF_MEMORY = 2

_INTEGRATED = 18  # CU_DEVICE_ATTRIBUTE_INTEGRATED
_COMPUTE_MODE = 20  # CU_DEVICE_ATTRIBUTE_COMPUTE_MODE
_BLOCKING_SYNC = 0x04  # CU_CTX_SCHED_BLOCKING_SYNC. Without it, each wait for a GPU spins on a CPU.

# cuda.h renames several calls to NAME_v2. The library's plain NAME is an older call, with 32-bit addresses.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetAttribute": (POINTER(c_int), c_int, c_int),
    "cuDeviceCanAccessPeer": (POINTER(c_int), c_int, c_int),
    "cuCtxCreate_v2": (POINTER(c_void_p), c_uint, c_int),
    "cuCtxSetCurrent": (c_void_p,),
    "cuCtxSynchronize": (),
    "cuCtxEnablePeerAccess": (c_void_p, c_uint),
    "cuMemGetInfo_v2": (POINTER(c_size_t), POINTER(c_size_t)),
    "cuMemAlloc_v2": (POINTER(c_uint64), c_size_t),
    "cuMemAllocHost_v2": (POINTER(c_void_p), c_size_t),
    "cuMemsetD32_v2": (c_uint64, c_uint, c_size_t),
    "cuMemcpyDtoH_v2": (c_void_p, c_uint64, c_size_t),
    "cuMemcpyHtoDAsync_v2": (c_uint64, c_void_p, c_size_t, c_void_p),
    "cuMemcpyPeer": (c_uint64, c_void_p, c_uint64, c_void_p, c_size_t),
    "cuModuleLoadData": (POINTER(c_void_p), c_void_p),
    "cuModuleGetFunction": (POINTER(c_void_p), c_void_p, c_char_p),
    "cuLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), POINTER(c_void_p)),
    "cuEventCreate": (POINTER(c_void_p), c_uint),
    "cuEventRecord": (c_void_p, c_void_p),
    "cuEventSynchronize": (c_void_p,),
    "cuEventElapsedTime": (POINTER(c_float), c_void_p, c_void_p),
}


class CudaError(Exception):
    def __init__(self, code: int | None, text: str) -> None:
        super().__init__(text)
        self.code = code  # None where the library, or a call of it, is missing.


class Reserved(Exception):
    """The GPU is in a compute mode in which the test's context could shut a job out."""


class Cuda:
    """libcuda in this process. Nothing is ever freed, because the process ends with its one test."""

    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL("libcuda.so.1")
        except OSError as error:
            raise CudaError(None, str(error)) from None
        self.call("cuInit", 0)

    def call(self, name: str, *arguments: object) -> None:
        function = getattr(self._library, name, None)
        if function is None:
            raise CudaError(None, f"libcuda has no {name}")
        function.argtypes = SIGNATURES[name]
        if code := function(*arguments):
            label = c_char_p()
            self._library.cuGetErrorName(code, byref(label))
            raise CudaError(code, f"{name} returned {code} ({(label.value or b'unknown').decode()})")

    def _get(self, name: str, *arguments: object) -> Any:
        """The value that a call gives through its first parameter."""
        result = SIGNATURES[name][0]._type_()
        self.call(name, byref(result), *arguments)
        return result.value

    def open(self, ordinal: int) -> int:
        """Make a context on the device at this place in CUDA_VISIBLE_DEVICES, and make it the current one."""
        device = self._get("cuDeviceGet", ordinal)
        if self._get("cuDeviceGetAttribute", _COMPUTE_MODE, device):
            raise Reserved("its compute mode is exclusive or prohibited")
        return int(self._get("cuCtxCreate_v2", _BLOCKING_SYNC, device))

    def shares_host_memory(self, ordinal: int) -> bool:
        return bool(self._get("cuDeviceGetAttribute", _INTEGRATED, self._get("cuDeviceGet", ordinal)))

    def are_peers(self, ordinal: int, other: int) -> bool:
        devices = self._get("cuDeviceGet", ordinal), self._get("cuDeviceGet", other)
        return bool(self._get("cuDeviceCanAccessPeer", *devices))

    def free_bytes(self) -> int:
        free, total = c_size_t(), c_size_t()
        self.call("cuMemGetInfo_v2", byref(free), byref(total))
        return free.value

    def allocate(self, size: int) -> int:
        return int(self._get("cuMemAlloc_v2", size))

    def allocate_on_host(self, size: int) -> int:
        return int(self._get("cuMemAllocHost_v2", size))

    def clear_word(self, address: int) -> None:
        self.call("cuMemsetD32_v2", address, 0, 1)

    def read_words(self, address: int, count: int) -> list[int]:
        words = (c_uint * count)()
        self.call("cuMemcpyDtoH_v2", words, address, ctypes.sizeof(words))
        return list(words)

    def kernels(self, ptx: bytes, *names: str) -> list[int]:
        module = self._get("cuModuleLoadData", ctypes.create_string_buffer(ptx))
        return [self._get("cuModuleGetFunction", module, name.encode()) for name in names]

    def run(self, kernel: int, blocks: int, threads: int, *values: c_uint | c_uint64) -> None:
        """Launch a kernel and wait for it. Only the wait tells of an error on the GPU."""
        parameters = (c_void_p * len(values))(*map(ctypes.addressof, values))
        self.call("cuLaunchKernel", kernel, blocks, 1, 1, threads, 1, 1, 0, None, parameters, None)
        self.call("cuCtxSynchronize")

    def mark(self) -> int:
        """An event, which takes the GPU's time once the work that is queued now has ended."""
        event = self._get("cuEventCreate", 0)
        self.call("cuEventRecord", event, None)
        return int(event)

    def seconds_between(self, start: int, end: int) -> float:
        self.call("cuEventSynchronize", end)
        return float(self._get("cuEventElapsedTime", start, end)) / 1000
