"""Has a GPU write a pattern to its memory and check it, and checks a sample of that on the CPU."""

from ctypes import c_uint, c_uint64
from pathlib import Path
from typing import NamedTuple

from nodeagent.health.selftest.libcuda import OUT_OF_MEMORY, Cuda, CudaError

PTX = Path(__file__).with_name("kernels.ptx")

_WORD_BYTES = 4
_ALL_BITS = 0xFFFFFFFF
_QUICK_BYTES = 256 << 20  # More than a GPU's cache holds.
_REGION_BYTES = 1 << 30  # The kernels count words in 32 bits.
_FULL_SHARE = 0.9  # Of the free memory.
_SAMPLE_WORDS = 64  # From each end of a region.
_BLOCKS = 2048  # Several for each multiprocessor of the largest GPU.
_THREADS = 256


class Region(NamedTuple):
    address: int
    words: int
    seed: int  # Each region has its own, so that two addresses of one cell show.


def word_at(index: int, seed: int, flip: int) -> int:
    """The pattern, as the function of this name in kernels.ptx computes it."""
    x = (index * 0x9E3779B1 + seed) & _ALL_BITS
    x ^= x >> 15
    x = (x * 0x85EBCA6B) & _ALL_BITS
    low, high = x & 0x7FF, x >> 21
    return x ^ (low * high + low) ^ flip


def _allocate(cuda: Cuda, is_full: bool) -> list[Region]:
    free = cuda.free_bytes()
    # Where the GPU's memory is the host's, taking most of it would starve the pods.
    takes_most = is_full and not cuda.shares_host_memory(0)
    wanted = int(free * _FULL_SHARE) if takes_most else min(_QUICK_BYTES, free // 2)
    regions: list[Region] = []
    for offset in range(0, wanted - _WORD_BYTES, _REGION_BYTES):
        words = min(_REGION_BYTES, wanted - offset) // _WORD_BYTES
        regions.append(Region(cuda.allocate(words * _WORD_BYTES), words, seed=len(regions) + 1))
    if not regions:
        raise CudaError(OUT_OF_MEMORY, "no memory is free")
    return regions


def _wrong_in_sample(cuda: Cuda, region: Region, flip: int) -> int:
    """A GPU that computes wrongly may agree with itself, so the CPU gives a second opinion."""
    count = min(_SAMPLE_WORDS, region.words)
    wrong = 0
    for first in (0, region.words - count):
        found = cuda.read_words(region.address + first * _WORD_BYTES, count)
        wrong += sum(word != word_at(index, region.seed, flip) for index, word in enumerate(found, first))
    return wrong


def check(cuda: Cuda, is_full: bool, blocks: int = _BLOCKS, threads: int = _THREADS) -> dict[str, int]:
    """Test the first visible device. Returns the bytes covered, and how many words were wrong."""
    cuda.open(0)
    fill, verify = cuda.kernels(PTX.read_bytes(), "fill", "verify")
    tally = cuda.allocate(_WORD_BYTES)
    regions = _allocate(cuda, is_full)

    def run(kernel: int, region: Region, flip: int, *more: c_uint64) -> None:
        values = c_uint64(region.address), c_uint(region.words), c_uint(region.seed), c_uint(flip)
        cuda.run(kernel, blocks, threads, *values, *more)

    wrong = 0
    for flip in (0, _ALL_BITS):  # Every bit must hold both values.
        for region in regions:
            run(fill, region, flip)
        for region in regions:
            cuda.clear_word(tally)
            run(verify, region, flip, c_uint64(tally))
            [right] = cuda.read_words(tally, 1)
            wrong += max(abs(region.words - right), _wrong_in_sample(cuda, region, flip))
    return {"covered_bytes": sum(region.words for region in regions) * _WORD_BYTES, "wrong_words": wrong}
