"""What NVML reports of a GPU, from its calls to the daemon's verdict, the Node's condition and `doctor`."""

import json

import msgspec
import pynvml
import pytest
from msgspec.structs import replace

from nodeagent.config.schema import Health
from nodeagent.model.facts import Driver, KernelModule
from nodeagent.model.gpus import Wear
from nodeagent.nvidia.nvml import child
from nodeagent.operations.doctor.diagnosis import diagnose
from nodeagent.operations.doctor.observations import Expectation, Observations, Probes
from tests.daemon.world import SimulatedNvml, World
from tests.gpus import h200s
from tests.machines import H100, machine

THREE = h200s([], [], [], wear=Wear(repair_pending=False, recovery=0))
SOUND = replace(THREE, gpus=THREE.gpus[1:])  # At the addresses that `machine` has on its bus.
ADDRESS = SOUND.gpus[1].address


def second_gpu(**fields):
    return replace(SOUND, gpus=(SOUND.gpus[0], replace(SOUND.gpus[1], **fields)))


# The survey, the error's number, the condition's reason, and whether the driver itself can end it.
DAMAGE = {
    "remap-pending": (second_gpu(wear=Wear(repair_pending=True)), 93, "GpuNeedsReset", True),
    "remap-failed": (second_gpu(wear=Wear(remap_failed=True)), 248, "ReplaceNode", False),
    "recovery-action": (second_gpu(wear=Wear(recovery=1)), 93, "GpuNeedsReset", True),
    "inforom": (second_gpu(wear=Wear(inforom_corrupt=True)), 87, "CorruptInforom", False),
    "lost": (replace(SOUND, gpus=SOUND.gpus[:1], lost=("GPU 1 returned 15",)), 93, "GpuLost", True),
    "licence": (second_gpu(licensed=False), 81, "Unlicensed", True),
    "fabric": (second_gpu(fabric_state=2), 79, "FabricNotReady", True),
}


@pytest.fixture
def world(tmp_path, monkeypatch):
    """A ready node that only reports faults. NVML answers with its `survey`."""
    monkeypatch.setattr(SimulatedNvml, "_ask", lambda nvml, *_: msgspec.to_builtins(nvml._world.survey))
    monkeypatch.setattr(SimulatedNvml, "_ask_watch", lambda nvml, *_: str(nvml._world.survey))
    monkeypatch.setattr("nodeagent.health.checks._UNLICENSED_SECONDS", 5)
    world = World(tmp_path, monkeypatch)
    world.survey = SOUND
    world.configure(json.dumps({"health": {"onFault": "report"}}))
    world.run(5)
    assert world.status()["state"] == "ready"
    return world


@pytest.mark.parametrize(("survey", "code", "reason", "passes"), DAMAGE.values(), ids=DAMAGE)
def test_each_has_its_error_and_ends_only_if_the_driver_can_end_it(world, survey, code, reason, passes):
    world.survey = survey
    world.run(25)

    assert (world.status()["error"]["code"], world.news.status, world.news.reason) == (code, "False", reason)
    [health] = [step for step in world.status()["steps"] if step["id"] == "health"]
    assert ADDRESS in health["error"]["message"]
    world.survey = SOUND
    world.run(15)
    assert (world.status()["state"] == "ready", "withheld" in world.harms) == (passes, False)


@pytest.mark.parametrize("name", DAMAGE)
def test_doctor_gives_the_same_error(name):
    survey, code, _, _ = DAMAGE[name]
    module = KernelModule(survey.version, "open")
    seen = Observations(
        settings=Health(),
        facts=machine(H100, H100, driver=Driver(module, module, module.version)),
        expectation=Expectation(2, "the size", {}, None),
        probes=Probes(survey=survey),
    )

    root, *_ = diagnose(seen)

    assert (root.severity, root.cause.code, root.pci) == ("error", code, ADDRESS)


def unsupported(*_):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


@pytest.mark.parametrize("is_pending", [True, False])
def test_before_ampere_pages_that_wait_to_be_retired_are_the_pending_repair(monkeypatch, is_pending):
    for call in ("RemappedRows", "TotalEccErrors", "FieldValues"):
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{call}", unsupported)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetRetiredPagesPendingStatus", lambda handle: int(is_pending))

    assert child._wear(None) == {"repair_pending": is_pending}


@pytest.mark.parametrize(
    ("code", "is_corrupt"),
    [(pynvml.NVML_ERROR_CORRUPTED_INFOROM, True), (pynvml.NVML_ERROR_NOT_SUPPORTED, False)],
)
def test_only_nvmls_word_for_it_makes_an_inforom_corrupt(monkeypatch, code, is_corrupt):
    def validate(handle):
        raise pynvml.NVMLError(code)

    monkeypatch.setattr(pynvml, "nvmlDeviceValidateInforom", validate)

    assert child._has_corrupt_inforom(None) == is_corrupt
