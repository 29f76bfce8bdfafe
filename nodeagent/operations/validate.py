"""Runs the fitness checks and the self-test now."""

from dataclasses import dataclass

from nodeagent.health.fitness import passive_now, self_test_record
from nodeagent.health.fitness.standard import Standard, standard_of
from nodeagent.health.selftest import run
from nodeagent.health.selftest.rules import Level
from nodeagent.model.errors import Cause, ErrorDocument, Failure
from nodeagent.model.fitness import Result
from nodeagent.model.gpus import Survey
from nodeagent.nvidia import cuda
from nodeagent.nvidia.decisions import nvml_seconds_for
from nodeagent.nvidia.hardware import Hardware
from nodeagent.nvidia.nvml.probe import Nvml
from nodeagent.operations import inputs
from nodeagent.operations.privileges import require_root
from nodeagent.plan import inventory, planner
from nodeagent.system import files
from nodeagent.system.stored import records, statusfile


@dataclass(frozen=True)
class Validation:
    results: list[Result]
    fault: ErrorDocument | None  # One that is graver than any fitness check's, such as a lost GPU.

    @property
    def error(self) -> ErrorDocument | None:
        """The worst finding. Warnings do not count."""
        failed = [result.describe() for result in self.results if result.status == "ERROR"]
        if self.fault or not failed:
            return self.fault
        return Failure(Cause.UNFIT, "\n".join(failed)).document()


def _refuse_unless_testable(hardware: Hardware) -> None:
    if not hardware.kinds:
        raise Failure(Cause.GPUS_MISSING, "this host has no NVIDIA GPU that the agent looks after")
    if records.pause():
        raise Failure(Cause.PAUSED, "no self-test runs during a pause")
    if (upgrade := records.upgrade()) and upgrade.is_under_way:
        raise Failure(Cause.GPUS_BUSY, "the driver is being changed")
    if not cuda.has_worked():
        why = "the agent has not brought CUDA up on this load of the driver; run `nodeagent start` first"
        raise Failure(Cause.CUDA_INIT_FAILED, why)


def _graver_fault(survey: Survey | None) -> ErrorDocument | None:
    """A lost GPU, or what the daemon's health step has found, as from an Xid."""
    if survey and survey.lost:
        return Failure(Cause.GPU_LOST, "; ".join(survey.lost)).document()
    status = statusfile.current()
    for step in status["steps"] if status["state"] != "stopped" else ():
        is_fault = step["role"] == "health" and step["state"] in ("degraded", "failed")
        # The daemon's fitness findings are older than the ones that were just made.
        if is_fault and step["error"] and step["error"]["code"] != Cause.UNFIT.code:
            return step["error"]
    return None


def _self_test(
    level: Level, standard: Standard, hardware: Hardware, nvml: Nvml, seconds: int
) -> list[Result]:
    """This test's results, and the errors of earlier tests that it has not ended."""
    with_copies = level == "full" and run.has_links_to_judge(hardware)
    fresh = [each.result for each in run.self_test(level, standard, nvml, seconds, with_copies)]
    standing = [each for each in self_test_record.load() if each.status == "ERROR" and each not in fresh]
    return [
        result
        for result in (*fresh, *standing)
        if standard.action(result.name) != "off" and result.pci not in hardware.ignored
    ]


def validate(level: Level) -> Validation:
    require_root("validate", "computes on the GPUs, and records what it finds")
    config, _ = inputs.configuration_in_force(files.ROOT)
    hardware = planner.plan(config, inventory.gather()).hardware
    _refuse_unless_testable(hardware)
    nvml = Nvml()
    nvml.ignore(hardware.ignored)
    seconds = nvml_seconds_for(config, hardware.usable)
    tested = _self_test(level, standard_of(config, hardware.sku), hardware, nvml, seconds)
    # These come second, so that they see the errors that the test's load has caused.
    nvml.forget()
    passive = passive_now.results(config, hardware.sku, nvml)
    return Validation([*passive, *tested], _graver_fault(nvml.last))
