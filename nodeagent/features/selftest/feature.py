"""The quick self-test, in which each GPU computes something before it is offered to a pod."""

from nodeagent.features.contract import Anchors, Feature, Part, Slot
from nodeagent.features.selftest.step import GpusTested
from nodeagent.health.fitness.standard import Standard
from nodeagent.health.selftest import run
from nodeagent.model import paths
from nodeagent.nvidia.decisions import Decisions


def _plan(decisions: Decisions, after: Anchors) -> Part | None:
    settings = decisions.config.fitness
    if settings.self_test == "off" or not run.runs_kernels(Standard(settings)):
        return None
    step = GpusTested(after=(after.cuda,), nvml_seconds=decisions.nvml_seconds)
    return Part(steps={Slot.BEFORE_KUBELET: [step]})


SELF_TEST = Feature(plan=_plan, files=(paths.SELF_TEST,))
