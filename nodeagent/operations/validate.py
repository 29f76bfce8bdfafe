"""Runs the fitness checks and the self-test now."""

from dataclasses import dataclass

from nodeagent.health.fitness import passive_now, self_test_record
from nodeagent.health.fitness.standard import Standard, standard_of
from nodeagent.health.ruling import short
from nodeagent.health.selftest import run
from nodeagent.health.selftest.rules import Level, Verdict
from nodeagent.model.errors import Cause, ErrorDocument, Failure
from nodeagent.model.fitness import Result
from nodeagent.model.status import Status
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
    faults_of_gpus: list[tuple[str, str]]  # The address and the message of each such fault that has a GPU.
    untested: list[str]  # The GPUs that have computed nothing.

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


def _lost(nvml: Nvml) -> list[tuple[str, str]]:
    """The address of each GPU that NVML has lost, with what it says."""
    survey = nvml.last
    if not survey or not survey.lost:
        return []
    return [(gpu.address, survey.lost[0]) for gpu in nvml.wanted() if not survey.has(gpu.address)]


def _faults_of_gpus(nvml: Nvml, status: Status) -> list[tuple[str, str]]:
    known = [
        (device["pci"], finding["message"])
        for device in status["devices"]
        for finding in device["findings"]
        if finding["severity"] == "error" and finding["code"] != Cause.UNFIT.code
    ]
    return known + [(address, why) for address, why in _lost(nvml) if address not in dict(known)]


def _graver_fault(nvml: Nvml, status: Status) -> ErrorDocument | None:
    """A lost GPU, or what the daemon's health step has found, as from an Xid."""
    if nvml.last and nvml.last.lost:
        addresses = ", ".join(address for address, _ in _lost(nvml))
        return Failure(Cause.GPU_LOST, f"{addresses or 'a GPU'}: {nvml.last.lost[0]}").document()
    for step in status["steps"] if status["state"] != "stopped" else ():
        is_fault = step["role"] == "health" and step["state"] in ("degraded", "failed")
        # The daemon's fitness findings are older than the ones that were just made.
        if is_fault and step["error"] and step["error"]["code"] != Cause.UNFIT.code:
            return step["error"]
    return None


def _results(fresh: list[Verdict], standard: Standard, hardware: Hardware) -> list[Result]:
    """This test's results, and the errors of earlier tests that it has not ended."""
    earlier = [
        each for each in self_test_record.verdicts() if each.result.status == "ERROR" and each not in fresh
    ]
    return [
        result
        for result in map(self_test_record.with_remedy, (*fresh, *earlier))
        if standard.action(result.name) != "off" and result.pci not in hardware.ignored
    ]


def _untested(fresh: list[Verdict], level: Level, nvml: Nvml) -> list[str]:
    tested = {
        each.result.pci for each in fresh if each.task == level and each.result.status in ("OK", "ERROR")
    }
    return sorted({short(gpu.address) for gpu in nvml.wanted()} - tested)


def validate(level: Level) -> Validation:
    require_root("validate", "computes on the GPUs, and records what it finds")
    config, _ = inputs.configuration_in_force(files.ROOT)
    hardware = planner.plan(config, inventory.gather()).hardware
    _refuse_unless_testable(hardware)
    nvml = Nvml()
    nvml.ignore(hardware.ignored)
    seconds = nvml_seconds_for(config, hardware.usable)
    standard = standard_of(config, hardware.sku)
    with_copies = level == "full" and run.has_links_to_judge(hardware)
    fresh = run.self_test(level, standard, nvml, seconds, with_copies)
    # These come second, so that they see the errors that the test's load has caused.
    nvml.forget()
    passive = passive_now.results(config, hardware.sku, nvml)
    status = statusfile.current()
    return Validation(
        results=[*passive, *_results(fresh, standard, hardware)],
        fault=_graver_fault(nvml, status),
        faults_of_gpus=_faults_of_gpus(nvml, status),
        untested=_untested(fresh, level, nvml),
    )
