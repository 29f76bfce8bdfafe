"""The child that keeps an NVML session open, because opening one costs far more than a question does."""

import ctypes
import json
import os
import select
import sys
import threading
from collections.abc import Collection
from contextlib import suppress
from typing import NoReturn

import pynvml

from nodeagent.nvidia.nvml import child


def _vitals(index: int, ignored: Collection[str]) -> object:
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        return None if child.address_of(handle) in ignored else child.vitals(handle)
    except pynvml.NVMLError as error:
        return error.value


def answer_with_vitals(ignored: Collection[str]) -> None:
    """Prints one line for each line that it reads. The agent only compares it with the line before."""
    for _ in sys.stdin:
        gpus = [_vitals(index, ignored) for index in range(pynvml.nvmlDeviceGetCount())]
        print(json.dumps(gpus), flush=True)


def print_xids() -> NoReturn:
    """Prints each Xid as ADDRESS NUMBER."""
    addresses = {}
    waiting = pynvml.nvmlEventSetCreate()
    for index in range(pynvml.nvmlDeviceGetCount()):
        with suppress(pynvml.NVMLError):
            gpu = pynvml.nvmlDeviceGetHandleByIndex(index)
            addresses[ctypes.cast(gpu, ctypes.c_void_p).value] = child.address_of(gpu)
            pynvml.nvmlDeviceRegisterEvents(gpu, pynvml.nvmlEventTypeXidCriticalError, waiting)
    while True:
        with suppress(pynvml.NVMLError_Timeout):
            event = pynvml.nvmlEventSetWait_v2(waiting, 5000)
            # By the handle, because a GPU that has just fallen off the bus cannot tell its address.
            print(addresses[ctypes.cast(event.device, ctypes.c_void_p).value], event.eventData, flush=True)


def _end_with_the_agent() -> None:
    """In a thread of its own, because the main one may be stuck in the driver."""
    hangup = select.poll()
    hangup.register(sys.stdin, select.POLLHUP)
    hangup.poll()
    os._exit(0)


if __name__ == "__main__":
    try:
        threading.Thread(target=_end_with_the_agent, daemon=True).start()
        pynvml.nvmlInit()
        if sys.argv[1] == "events":
            print_xids()
        answer_with_vitals(ignored=sys.argv[2:])
    finally:
        os._exit(0)  # The library's exit handlers can hang too. After an error, a survey finds its cause.
