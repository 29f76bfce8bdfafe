"""A fabric that is still training, and a licence that has yet to come, are waited for."""

from types import SimpleNamespace

import msgspec
import pytest

from nodeagent.engine.step import Fine
from nodeagent.model.errors import Cause, Failure
from nodeagent.nvidia import cuda
from nodeagent.nvidia.fabric import FabricTrained
from nodeagent.nvidia.host import Host
from nodeagent.nvidia.licence import Licensed
from nodeagent.nvidia.nvml.probe import Nvml
from nodeagent.system import programs
from nodeagent.system.stored import state
from tests.gpus import h200s
from tests.machines import A100, machine, planned


class Answering(Nvml):
    def __init__(self, survey, cuinit=0):
        super().__init__(clock=lambda: 1000)
        self._survey, self._cuinit = survey, cuinit

    def _ask(self, seconds, cause, module, *arguments):
        if module.endswith("cuda_child"):
            return {"error": self._cuinit, "text": f"cuInit returned {self._cuinit}"}
        return msgspec.to_builtins(self._survey)


def with_fabric_state(number):
    survey = h200s([])
    return msgspec.structs.replace(survey, gpus=(msgspec.structs.replace(*survey.gpus, fabric_state=number),))


@pytest.mark.parametrize(
    ("switches", "fabric_state", "code", "is_retried"),
    [(6, 0, 802, True), (6, 0, 999, False), (6, 3, 802, False), (0, 0, 802, False)],
)
def test_cuinit_is_retried_only_where_it_is_the_one_sign_of_a_fabric_in_training(
    monkeypatch, switches, fabric_state, code, is_retried
):
    monkeypatch.setattr(cuda, "fabric_run", lambda: "1:1")
    steps = planned(machine(A100, switches=switches), {"timeouts": {"fabricSeconds": 77}}).steps
    [step] = [step for step in steps if step.id == "cuda"]
    host = Host(nvml=Answering(with_fabric_state(fabric_state), code))

    for _ in range(2):
        with pytest.raises(Failure) as caught:
            step.apply(host)

    assert (caught.value.transient, step.retry_seconds) == (is_retried, 77)
    assert host.nvml.cuda_trouble.looks == 1  # Two tries at once are one look.


def test_gpus_that_report_no_fabric_state_leave_the_verdict_to_cuinit():
    step = FabricTrained(managed=False, patience=1, nvml_seconds=1)

    assert isinstance(step.check(Host(nvml=Answering(with_fabric_state(0)))), Fine)


def test_a_missing_licence_is_an_error_once_its_time_is_up(monkeypatch):
    monkeypatch.setattr(programs, "find", lambda name: None)
    monkeypatch.setattr(state, "load", state.State)
    host = SimpleNamespace(nvml=Answering(h200s([], licensed=False)))

    verdict = Licensed(patience=9, nvml_seconds=1).check(host)

    assert (verdict.patience, verdict.then.cause) == (9, Cause.UNLICENSED)
