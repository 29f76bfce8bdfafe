"""Which pods hear of a GPU's fault."""

import pytest
from msgspec.structs import replace

from nodeagent.outputs.pod_events import addresses_of
from tests.gpus import h200s

LOST, SOUND, SLICED = (f"000{index}:00:00.0" for index in range(3))
THREE = h200s([], [], ["3g.71gb"])
SURVEY = replace(THREE, gpus=THREE.gpus[1:], lost=("GPU 0 returned 15",))


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        ("GPU-0", {LOST}),
        ("gpu-0", {LOST}),
        ("GPU-1", set()),
        ("gpu-1", set()),
        ("MIG-2-0", {SLICED}),
        ("gpu-2-mig-3g71gb-9-0", {SLICED}),
    ],
)
def test_a_device_is_traced_to_its_gpu(device, expected):
    assert addresses_of(device, SURVEY, blocked={LOST, SLICED}) == expected
