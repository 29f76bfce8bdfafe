"""When a change of layout is held back, and when a pending mode reboots the node."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from nodeagent.engine.step import Drifted
from nodeagent.features.mig.partition import MigLayout, wanted_layouts
from nodeagent.health.memory import HealthMemory
from nodeagent.health.ruling import Ruling
from nodeagent.kube import kubelet
from nodeagent.kube.distributions import flex
from nodeagent.kube.plugins import DEVICE_PLUGIN
from nodeagent.model import paths
from nodeagent.model.errors import Cause, Failure
from nodeagent.nvidia import cuda
from nodeagent.nvidia.host import Host
from nodeagent.nvidia.kernel import devices
from nodeagent.system import device_nodes, identity
from nodeagent.system.units import jobs, systemd
from tests.gpus import h200s
from tests.machines import configured

SECOND_GPU = {"mig": {"gpus": [{"indices": [1], "profile": "MIG1g"}]}}
POD_LIST = b"\x0a\x0f\x0a\x04long\x12\x07default"  # kubelet's answer, with the one pod default/long.


class Ampere:
    """NVML on GPUs whose mode stays pending."""

    def __init__(self):
        self.gpus = h200s([], [])

    def survey(self, seconds):
        return self.gpus

    def forget(self):
        pass

    def change(self, child, order, cause, seconds):
        gpus = [replace(gpu, mig_pending=gpu.uuid in order) for gpu in self.gpus.gpus]
        self.gpus = replace(self.gpus, gpus=tuple(gpus))


class Kubelet(kubelet.Kubelet):
    def __init__(self, granted):
        vars(self)["granted"] = granted

    def _asked(self, method):
        return nullcontext(POD_LIST)

    def _recorded_grants(self):
        return {"default_long": self.granted}

    def has_prepared_claims(self):
        return False


@pytest.fixture
def node(tmp_path, monkeypatch):
    """A node on Azure whose device plugin runs. `granted` has the GPUs of its one pod."""
    node = SimpleNamespace(host=Host(nvml=Ampere()), running={DEVICE_PLUGIN.unit}, granted=set())
    node.boot, node.scheduled = "first", []
    (tmp_path / DEVICE_PLUGIN.unit).touch()
    for owner, name, stand_in in (
        (paths, "STATE", tmp_path / "state.json"),
        (paths, "FAULTS", tmp_path / "faults.json"),
        (identity, "boot_id", lambda: node.boot),
        (identity, "is_azure", lambda: True),
        (cuda, "has_worked", lambda: True),
        (flex, "running", list),
        (kubelet, "find", lambda: Kubelet(node.granted)),
        (systemd, "drop_in", lambda unit: tmp_path / unit),
        (systemd, "unit", lambda unit: SimpleNamespace(running=unit in node.running, state="inactive")),
        (systemd, "start", lambda unit, cause: node.running.add(unit)),
        (systemd, "stop", lambda unit, cause: node.running.remove(unit)),
        (systemd, "reset_failed", lambda unit: None),
        (jobs, "Bus", nullcontext),
        (jobs, "_submit", lambda bus, unit, properties: node.scheduled.append(properties)),
    ):
        monkeypatch.setattr(owner, name, stand_in)
    return node


def step(**reboot):
    config = configured(SECOND_GPU | {"reboot": reboot})
    return MigLayout(mig=config.mig, reboot=config.reboot, kubelet=config.kubelet, nvml_seconds=1)


def failure_of(step, node):
    assert isinstance(step.check(node.host), Drifted)
    with pytest.raises(Failure) as caught:
        step.apply(node.host)
    return caught.value


def test_a_layout_does_not_change_on_a_gpu_with_a_fault(node):
    memory = node.host.memory(HealthMemory)
    memory.ruling = Ruling(Failure(Cause.GPU_NEEDS_RESET, "Xid 119"))

    failure = step().check(node.host).then

    assert (failure.cause, failure.severity) == (Cause.GPU_NEEDS_RESET, "pending")
    assert "layout stays" in failure.message
    memory.ruling = Ruling(is_clear=True)
    assert isinstance(step().check(node.host), Drifted)


@pytest.mark.parametrize(("faulty", "is_changed"), [("0000:00:00.0", True), ("0001:00:00.0", False)])
def test_only_the_faulty_gpu_keeps_its_layout(node, monkeypatch, faulty, is_changed):
    monkeypatch.setattr(devices, "missing_nodes", list)
    monkeypatch.setattr(device_nodes, "missing_links", dict)
    ruling = Ruling(Failure(Cause.GPU_NEEDS_RESET, "Xid 119"), frozenset([faulty]))
    node.host.memory(HealthMemory).ruling = ruling

    verdict = step().check(node.host)

    assert isinstance(verdict, Drifted) == is_changed
    assert "0001:00:00.0" in verdict.message


def test_a_lost_gpu_passes_its_layout_to_no_other():
    three = h200s([], [], [])
    survey = replace(three, gpus=three.gpus[1:])

    wanted = wanted_layouts(configured(SECOND_GPU).mig, survey, absent=["0000:00:00.0"])

    assert {uuid: bool(layout) for uuid, layout in wanted.items()} == {"GPU-1": True, "GPU-2": False}


def test_a_node_whose_other_gpus_are_at_work_keeps_its_plugin_and_is_not_rebooted(node):
    node.granted = {"GPU-0"}

    failure = failure_of(step(automatic=True), node)

    assert (failure.cause, failure.severity) == (Cause.REBOOT_REQUIRED, "pending")
    assert "no automatic reboot while GPUs are used by pod default/long" in failure.message
    assert (node.running, node.scheduled) == ({DEVICE_PLUGIN.unit}, [])


def test_a_pod_that_comes_after_the_check_puts_the_change_off_and_keeps_its_plugin(node):
    node.granted = {"GPU-1"}

    with pytest.raises(Failure) as caught:
        step().apply(node.host)

    assert (caught.value.cause, node.running) == (Cause.GPUS_BUSY, {DEVICE_PLUGIN.unit})
    assert node.host.nvml.gpus == h200s([], [])


@pytest.mark.parametrize("limit", [1, 2])
def test_automatic_reboots_end_at_their_limit(node, limit):
    automatic = step(automatic=True, delaySeconds=8, limit=limit)

    for boot in range(limit):
        node.boot = str(boot)
        assert failure_of(automatic, node).cause is Cause.REBOOT_REQUIRED
    node.boot = "last"
    failure = failure_of(automatic, node)

    assert (failure.cause, f"also after {limit} reboots" in failure.message) == (Cause.MIG_FAILED, True)
    reboots = [(job["SuccessAction"], [words for _, words, _ in job["ExecStart"]]) for job in node.scheduled]
    assert reboots == [("reboot", [["sleep", "8"]])] * limit
