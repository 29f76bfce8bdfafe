"""The device plugin's health check: which Xids it minds, and the NVML events that bring them."""

import ctypes
import os
from collections.abc import Iterator

from .nvml import Gpu

IGNORED = {13, 31, 43, 45, 68, 109}
# As in the real plugin, where a listed 0 therefore means every Xid too.
ALL = 0
XID_EVENT = 0x8


class Event(ctypes.Structure):
    _fields_ = (
        ("device", ctypes.c_void_p),
        ("type", ctypes.c_uint64),
        ("xid", ctypes.c_uint64),
        ("instances", ctypes.c_uint32 * 2),
    )


def listed(variable: str) -> set[int]:
    words = {word.strip() for word in os.environ.get(variable, "").lower().split(",")}
    return {ALL} if words & {"all", "xids"} else {int(word) for word in words if word.isdecimal()}


def minded(xid: int) -> bool:
    disabled, enabled = listed("DP_DISABLE_HEALTHCHECKS"), listed("DP_ENABLE_HEALTHCHECKS")
    if ALL in enabled:
        return True
    # The real plugin does not start its check then, whatever its documentation says of single Xids.
    if ALL in disabled:
        return False
    return xid in enabled or xid not in disabled | IGNORED


class Watch:
    """Sees only the events that come after it was made."""

    def __init__(self, gpus: list[Gpu]) -> None:
        self.library, self.events = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p()
        self.minors = {gpu.minor for gpu in gpus}
        self.library.nvmlEventSetCreate(ctypes.byref(self.events))
        for gpu in gpus:
            handle = ctypes.c_void_p()
            self.library.nvmlDeviceGetHandleByIndex_v2(gpu.index, ctypes.byref(handle))
            self.library.nvmlDeviceRegisterEvents(handle, ctypes.c_uint64(XID_EVENT), self.events)

    def condemned(self) -> Iterator[tuple[int, set[int]]]:
        """Each new Xid that counts, with its GPU's minor, or with all of them if that GPU does not answer."""
        event, minor = Event(), ctypes.c_uint()
        while not self.library.nvmlEventSetWait_v2(self.events, ctypes.byref(event), 0):
            if minded(event.xid):
                failed = self.library.nvmlDeviceGetMinorNumber(
                    ctypes.c_void_p(event.device), ctypes.byref(minor)
                )
                yield event.xid, self.minors if failed else {minor.value}

    def close(self) -> None:
        self.library.nvmlEventSetFree(self.events)
