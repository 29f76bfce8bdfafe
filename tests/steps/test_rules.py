import json

import pytest

from nodeagent.host.nvml import Gpu, Survey
from nodeagent.steps.cdi import staleness
from nodeagent.steps.packages import common_version

OFFERED = {
    "module": ["595.91.07-1", "580.178.04-1", "580.95.05-1ubuntu2", "580.95.05-1ubuntu1", "580.65.06-1"],
    "fabric": ["595.91.07-1", "1:580.95.05-1", "580.65.06-1"],
}


@pytest.mark.parametrize(
    ("wanted", "prefer", "versions"),
    [
        ("580", None, {"module": "580.95.05-1ubuntu2", "fabric": "1:580.95.05-1"}),
        ("580", "580.65.06", {"module": "580.65.06-1", "fabric": "580.65.06-1"}),
        ("580.178.04", None, None),
        ("580.95", None, None),
    ],
)
def test_one_driver_version_is_found_for_every_package(wanted, prefer, versions):
    assert common_version(OFFERED, wanted, prefer) == versions


SPEC = json.dumps(
    {
        "devices": [{"containerEdits": {"deviceNodes": [{"path": "/dev/nvidia0", "major": 195}]}}],
        "containerEdits": {
            "deviceNodes": [{"path": "/dev/nvidia-uvm", "major": 511}],
            "mounts": [{"hostPath": "/usr/lib/libcuda.so.580.65.06"}],
        },
    }
)


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        ("", "", None),
        (', "major": 511', "", None),
        ("511", "509", "has the wrong numbers for /dev/nvidia-uvm, which is 511:0"),
        ("65.06", "95.05", "has no library of driver 580.65.06"),
        ("nvidia0", "nvidia1", "lacks the GPU 0001:00:00.0"),
        ("/usr/lib", "/gone", "names /gone/libcuda.so.580.65.06, which does not exist"),
        (SPEC, "", "is not a CDI specification"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_cdi_specification_is_compared_with_the_machine(old, new, why):
    survey = Survey("580.65.06", (Gpu("0001:00:00.0", 0, True, False, 0, 0),))
    numbers = {"/dev/nvidia0": (195, 0), "/dev/nvidia-uvm": (511, 0), "/usr/lib/libcuda.so.580.65.06": (0, 0)}

    assert staleness(SPEC.replace(old, new), survey, numbers.get) == why
