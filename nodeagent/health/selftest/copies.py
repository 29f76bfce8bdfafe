"""Measures how fast a GPU copies from the host and to its peers, and reads its PCIe link under that load."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import pynvml

from nodeagent.health.selftest.libcuda import Cuda

_BYTES = 512 << 20
_COPIES = 8  # In one round.
_ROUNDS = 3  # The best counts. The first also wakes the link.


def _run_beside(address: str) -> None:
    """Move to the GPU's own CPUs, so that the host's buffer is in the memory that is nearest to it."""
    with suppress(OSError, ValueError):
        mask = int(Path(f"/sys/bus/pci/devices/{address}/local_cpus").read_text().replace(",", ""), 16)
        os.sched_setaffinity(0, [cpu for cpu in range(mask.bit_length()) if mask >> cpu & 1])


def _gb_per_second(cuda: Cuda, copy: Callable[[], None], meanwhile: Callable[[], None]) -> float:
    """`copy` only queues its work, so `meanwhile` runs while the link is busy."""
    rounds = []
    for _ in range(_ROUNDS):
        start = cuda.mark()
        for _ in range(_COPIES):
            copy()
        end = cuda.mark()
        meanwhile()
        rounds.append(cuda.seconds_between(start, end))
    return _COPIES * _BYTES / min(rounds) / 1e9


def from_host(cuda: Cuda, address: str, uuid: str) -> dict[str, float]:
    """The speed of copies to the first visible device, and its link as far as NVML tells it."""
    _run_beside(address)
    cuda.open(0)
    source, target = cuda.allocate_on_host(_BYTES), cuda.allocate(_BYTES)
    link: dict[str, float] = {}
    handle = None
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)

    def copy() -> None:
        cuda.call("cuMemcpyHtoDAsync_v2", target, source, _BYTES, None)

    def read_link() -> None:
        for name, question in (
            ("generation", pynvml.nvmlDeviceGetCurrPcieLinkGeneration),
            ("width", pynvml.nvmlDeviceGetCurrPcieLinkWidth),
        ):
            with suppress(pynvml.NVMLError):
                link[name] = max(link.get(name, 0), question(handle))

    speed = _gb_per_second(cuda, copy, read_link if handle else lambda: None)
    return {"gb_per_second": speed, **link}


def _to_peer(cuda: Cuda, own: int, source: int, ordinal: int) -> float:
    peer = cuda.open(ordinal)
    target = cuda.allocate(_BYTES)
    # Without access in both directions, the driver may copy through the host and say nothing of it.
    cuda.call("cuCtxEnablePeerAccess", own, 0)
    cuda.call("cuCtxSetCurrent", own)
    cuda.call("cuCtxEnablePeerAccess", peer, 0)

    def copy() -> None:
        cuda.call("cuMemcpyPeer", target, peer, source, own, _BYTES)

    return _gb_per_second(cuda, copy, lambda: None)


def to_peers(cuda: Cuda, visible: int) -> dict[str, float]:
    """The best speed from the first visible device to another, because a peer may be the slow one."""
    own = cuda.open(0)
    source = cuda.allocate(_BYTES)
    peers = [ordinal for ordinal in range(1, visible) if cuda.are_peers(0, ordinal)]
    speeds = [_to_peer(cuda, own, source, ordinal) for ordinal in peers]
    return {"gb_per_second": max(speeds)} if speeds else {}
