"""The self-test's PTX and its calls of libcuda, against NVIDIA's ptxas and cuda.h, and an interpreter."""

import ctypes
import re
import subprocess
from importlib.metadata import distribution

import pytest

from nodeagent.health.selftest import libcuda, pattern, rules
from tests.features.ptx import FIRST_ADDRESS, Gpu

REGION = FIRST_ADDRESS + (1 << 32)  # The first allocation is the tally.
UNSAMPLED = REGION + 4 * 100
C_TYPES = {
    "int": ctypes.c_int,
    "CUdevice": ctypes.c_int,
    "CUresult": ctypes.c_int,
    "CUdevice_attribute": ctypes.c_int,
    "unsigned int": ctypes.c_uint,
    "float": ctypes.c_float,
    "size_t": ctypes.c_size_t,
    "CUdeviceptr": ctypes.c_uint64,
    "char *": ctypes.c_char_p,
    **dict.fromkeys(
        ("void *", "CUcontext", "CUmodule", "CUfunction", "CUstream", "CUevent"), ctypes.c_void_p
    ),
}


@pytest.fixture(scope="module")
def header():
    return (
        distribution("nvidia-cuda-runtime-cu12").locate_file("nvidia/cuda_runtime/include/cuda.h").read_text()
    )


@pytest.mark.parametrize("architecture", [50, 60, 70, 75, 80, 86, 89, 90, 100, 103, 120, 121])
def test_ptxas_assembles_the_kernels(architecture, tmp_path):
    ptxas = distribution("nvidia-cuda-nvcc-cu12").locate_file("nvidia/cuda_nvcc/bin/ptxas")
    command = [ptxas, "--warning-as-error", f"-arch=sm_{architecture}", pattern.PTX, "-o", tmp_path / "cubin"]

    result = subprocess.run(command, capture_output=True, text=True)

    assert (result.returncode, result.stderr) == (0, "")


def ctype_of(text):
    text = text.removeprefix("const ").strip()
    return C_TYPES.get(text) or ctypes.POINTER(ctype_of(text.removesuffix("*")))


@pytest.mark.parametrize("symbol", libcuda.SIGNATURES)
def test_each_call_has_the_symbol_and_the_parameters_that_the_header_gives_it(header, symbol):
    name = symbol.removesuffix("_v2")
    renamed = re.search(rf"^#define {name} +(?:\w+\()?(\w+)", header, re.M)
    parameters = re.search(rf"^CUresult CUDAAPI {name}\((.*?)\);", header, re.M | re.S)[1]

    types = [re.sub(r"\w+$", "", each.strip()) for each in parameters.split(",") if each != "void"]

    assert symbol == (renamed[1] if renamed else name)
    assert libcuda.SIGNATURES[symbol] == tuple(map(ctype_of, types))


def test_the_numbers_are_the_headers(header):
    def number(name):
        return int(re.search(rf"^ +{name} += (\w+)", header, re.M)[1], 0)

    assert number("CUDA_ERROR_OUT_OF_MEMORY") == libcuda.OUT_OF_MEMORY
    assert number("CU_DEVICE_ATTRIBUTE_COMPUTE_MODE") == libcuda._COMPUTE_MODE
    assert number("CU_DEVICE_ATTRIBUTE_INTEGRATED") == libcuda._INTEGRATED
    assert number("CU_COMPUTEMODE_DEFAULT") == 0
    assert number("CU_CTX_SCHED_BLOCKING_SYNC") == libcuda._BLOCKING_SYNC
    assert {
        number("CUDA_ERROR_ECC_UNCORRECTABLE"): "memory",
        number("CUDA_ERROR_NVLINK_UNCORRECTABLE"): "nvlink",
    } == rules._NAMES_HARDWARE


@pytest.fixture
def check(monkeypatch):
    """Runs the agent's own test on an interpreted GPU, in regions of 200 words."""
    monkeypatch.setattr(pattern, "_REGION_BYTES", 800)
    return lambda gpu, is_full=True, blocks=3, threads=7: pattern.check(gpu, is_full, blocks, threads)


@pytest.mark.parametrize(("blocks", "threads"), [(1, 1), (3, 7), (5, 64)])
@pytest.mark.parametrize(("is_full", "covered"), [(False, 1000), (True, 1800)])
def test_a_sound_gpu_passes_with_every_word_written(check, blocks, threads, is_full, covered):
    gpu = Gpu(2004)

    assert check(gpu, is_full, blocks, threads) == {"covered_bytes": covered, "wrong_words": 0}
    assert len(set(gpu.memory.values())) == len(gpu.memory) == covered // 4 + 1


FLAWS = {
    "a bit that is stuck at 0": {"stored": lambda at, word: word & ~4 if at == UNSAMPLED else word},
    "a bit that is stuck at 1": {"stored": lambda at, word: word | 4 if at == UNSAMPLED else word},
    "two addresses of one cell": {"cell": lambda at: UNSAMPLED if at == UNSAMPLED + (1 << 32) else at},
    "a multiplier that is always wrong": {"arithmetic": {"fma.rn.f32": lambda a, b, c: a * b}},
    "a comparison that never holds": {"arithmetic": {"setp.eq.u32": lambda a, b: False}},
}


@pytest.mark.parametrize("flaw", FLAWS)
def test_a_flawed_gpu_fails(check, flaw):
    assert check(Gpu(2004, **FLAWS[flaw]))["wrong_words"] > 0


def test_the_full_level_does_not_take_most_of_the_hosts_memory(check):
    gpu = Gpu(2004)
    gpu.shares_host_memory = lambda ordinal: True

    assert check(gpu)["covered_bytes"] == 1000


def test_a_gpu_with_no_free_memory_does_not_pass(check):
    with pytest.raises(libcuda.CudaError, match="no memory"):
        check(Gpu(4))


@pytest.mark.parametrize("index", [0, 1, 2**28 - 1])
def test_the_kernels_and_the_cpu_agree_up_to_the_end_of_a_real_region(index):
    gpu = Gpu(0)
    [word_at] = gpu.kernels(pattern.PTX.read_bytes(), "word_at")

    assert gpu._call(word_at, [index, 80, 0xFFFFFFFF], {}) == pattern.word_at(index, 80, 0xFFFFFFFF)
