"""The hardware behind Azure's size names. It shares nothing with the agent's tables, which it tests."""

import re
from dataclasses import dataclass

from .layers import LabError


@dataclass(frozen=True)
class Board:
    name: str
    device: int
    subsystem: int
    memory_mib: int
    capability: str
    switches: int = 0
    switch_device: int = 0
    fabric: str = ""  # With no switch on PCI: "nvlsm" if the host trains it, "rack" if the rack does.
    vgpu: bool = False
    nvlinks: int = 0
    is_card: bool = False  # A PCIe card has its NVLinks, and no bridge on them.


K80 = Board("Tesla K80", 0x102D, 0x106C, 11441, "3.7")
M60 = Board("Tesla M60", 0x13F2, 0x115E, 8192, "5.2")
P40 = Board("Tesla P40", 0x1B38, 0x11D9, 24576, "6.1")
P100 = Board("Tesla P100-PCIE-16GB", 0x15F8, 0x118F, 16384, "6.0")
V100 = Board("Tesla V100-PCIE-16GB", 0x1DB4, 0x1214, 16384, "7.0")
V100_SXM = Board("Tesla V100-SXM2-32GB", 0x1DB5, 0x1249, 32768, "7.0", nvlinks=6)
T4 = Board("Tesla T4", 0x1EB8, 0x12A2, 15360, "7.5")
A10 = Board("NVIDIA A10-24Q", 0x2236, 0x14BF, 24512, "8.6", vgpu=True)
A100 = Board("NVIDIA A100 80GB PCIe", 0x20B5, 0x1533, 81920, "8.0", nvlinks=12, is_card=True)
A100_SXM_40 = Board("NVIDIA A100-SXM4-40GB", 0x20B0, 0x134F, 40960, "8.0", 6, 0x1AF1, nvlinks=12)
A100_SXM_80 = Board("NVIDIA A100-SXM4-80GB", 0x20B2, 0x1463, 81920, "8.0", 6, 0x1AF1, nvlinks=12)
H100_NVL = Board("NVIDIA H100 NVL", 0x2321, 0x1839, 95830, "9.0", nvlinks=18, is_card=True)
H100_SXM = Board("NVIDIA H100 80GB HBM3", 0x2330, 0x16C1, 81559, "9.0", 4, 0x22A3, nvlinks=18)
H200 = Board("NVIDIA H200", 0x2335, 0x18BE, 143771, "9.0", 4, 0x22A3, nvlinks=18)
B200 = Board("NVIDIA B200", 0x2901, 0x1999, 183359, "10.0", fabric="nvlsm", nvlinks=18)
GB200 = Board("NVIDIA GB200", 0x2941, 0x2046, 189471, "10.0", fabric="rack", nvlinks=18)
GB300 = Board("NVIDIA GB300", 0x31C2, 0x21F1, 284208, "10.3", fabric="rack", nvlinks=18)
RTX_PRO = Board("NVIDIA RTX Pro 6000 Blackwell DC-4-96Q", 0x2BB5, 0x2187, 98304, "12.0", vgpu=True)

# The first match wins. Where a pattern captures the size's cores, the number is cores per GPU.
FAMILIES = [
    (r"nd\d+\w*_h100_v5", H100_SXM, 8),
    (r"nd\d+\w*_h200_v5", H200, 8),
    (r"nd\d+\w*_b200_v6", B200, 8),
    (r"nd\d+\w*_gb200_v6", GB200, 4),
    (r"nd\d+\w*_gb300_v6", GB300, 4),
    (r"nd\d+am\w*_v4", A100_SXM_80, 8),
    (r"nd\d+as\w*_v4", A100_SXM_40, 8),
    (r"nd40r?s_v[23]", V100_SXM, 8),
    (r"nd(\d+)r?s", P40, 6),
    (r"ncc?(\d+)\w*_h100_v5", H100_NVL, 40),
    (r"nc(\d+)\w*_a100_v4", A100, 24),
    (r"nc(\d+)\w*_t4_v3", T4, 16),
    (r"nc(\d+)\w*_rtxpro6000bse_v6", RTX_PRO, 128),
    (r"n[cv](\d+)\w*_a10_v[45]", A10, 36),
    (r"nc(\d+)r?s_v3", V100, 6),
    (r"nc(\d+)r?s_v2", P100, 6),
    (r"nc(\d+)r?", K80, 6),
    (r"nv(\d+)s_v3", M60, 12),
    (r"nv(\d+)(?:r|s_v2)?", M60, 6),
]
# The InfiniBand ports of the sizes with an "r", and their Gb/s.
INFINIBAND = [
    (r"nd\d+isr\w*_gb300_v6", 4, 800),
    (r"nd\d+isr\w*_gb200_v6", 4, 400),
    (r"nd\d+isr\w*_v[56]", 8, 400),
    (r"nd\d+am?sr\w*_v4", 8, 200),
    (r"nd40rs_v2", 1, 100),
]
WITHOUT_NVIDIA = r"[^n].*|n[gp].*|.*_(mi300x|v710)_.*|nv\d+ah?s_v4"


def hardware(sku: str) -> tuple[Board, int]:
    """A size's board and how many it has. A size without any gets a T4, should one be plugged in."""
    name = sku.lower().removeprefix("standard_").removesuffix("_promo")
    for pattern, board, number in FAMILIES:
        if match := re.fullmatch(pattern, name):
            return board, max(1, int(match[1]) // number) if match.groups() else number
    if re.fullmatch(WITHOUT_NVIDIA, name):
        return T4, 0
    raise LabError(f"the lab knows no hardware for {sku}; add its family to tests/lab/sizes.py")


def infiniband(sku: str) -> tuple[int, int]:
    """How many InfiniBand ports a size has, and their rate."""
    name = sku.lower().removeprefix("standard_")
    for pattern, ports, gbps in INFINIBAND:
        if re.fullmatch(pattern, name):
            return ports, gbps
    return 0, 0
