"""Runs the fitness checks and the self-test now."""

from dataclasses import dataclass

from nodeagent.azure import size_lookup
from nodeagent.health.findings import Finding
from nodeagent.health.fitness import passive_now, self_test_record
from nodeagent.health.fitness.standard import Standard, standard_of
from nodeagent.health.selftest import run
from nodeagent.health.selftest.rules import Level, Verdict
from nodeagent.model.errors import Cause, ErrorDocument, Failure
from nodeagent.model.fitness import Result
from nodeagent.model.gpus import Survey, short_address
from nodeagent.nvidia import cuda
from nodeagent.nvidia.decisions import nvml_seconds_for
from nodeagent.nvidia.hardware import Hardware
from nodeagent.nvidia.nvml.probe import Nvml
from nodeagent.operations import inputs
from nodeagent.operations.doctor import diagnosis
from nodeagent.operations.doctor.observing import observe
from nodeagent.operations.privileges import require_root
from nodeagent.plan import inventory, planner
from nodeagent.system import files
from nodeagent.system.stored import records


@dataclass(frozen=True)
class Validation:
    results: list[Result]
    faults: list[Finding]  # These are graver than any fitness check's, such as a lost GPU.
    untested: list[str]  # The GPUs that have computed nothing.

    @property
    def error(self) -> ErrorDocument | None:
        """The worst finding. Warnings do not count."""
        if self.faults:
            return Failure(self.faults[0].cause, self.faults[0].message).document()
        failed = [result.describe() for result in self.results if result.status == "ERROR"]
        return Failure(Cause.UNFIT, "\n".join(failed)).document() if failed else None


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


def _results(fresh: list[Verdict], standard: Standard, survey: Survey | None) -> list[Result]:
    """This test's results, and the errors of earlier tests that it has not ended."""
    results = [self_test_record.with_remedy(each) for each in fresh]
    results += [
        each for each in self_test_record.load(survey) if each.status == "ERROR" and each not in results
    ]
    ignored = {gpu.address for gpu in survey.ignored} if survey else set()
    return [each for each in results if standard.action(each.name) != "off" and each.pci not in ignored]


def _untested(fresh: list[Verdict], level: Level, nvml: Nvml) -> list[str]:
    tested = {
        each.result.pci for each in fresh if each.task == level and each.result.status in ("OK", "ERROR")
    }
    return sorted({short_address(gpu.address) for gpu in nvml.wanted()} - tested)


def validate(level: Level) -> Validation:
    require_root("validate", "computes on the GPUs, and records what it finds")
    config, _ = inputs.configuration_in_force(files.ROOT)
    facts = inventory.gather()
    hardware = planner.plan(config, facts).hardware
    _refuse_unless_testable(hardware)
    if size_lookup.asks_imds(config, facts) and not hardware.sku:
        raise Failure(
            Cause.IMDS_FAILED, "the VM size is not known yet, and it says what the machine should have"
        )
    nvml = Nvml()
    nvml.ignore(hardware.ignored)
    seconds = nvml_seconds_for(config, hardware.usable)
    standard = standard_of(config, hardware.sku)
    with_copies = level == "full" and run.has_links_to_judge(hardware)
    fresh = run.self_test(level, standard, nvml, seconds, with_copies)
    # These come second, so that they see the errors that the test's load has caused.
    nvml.forget()
    passive = passive_now.run_checks(config, hardware.sku, nvml)
    return Validation(
        results=[*passive, *_results(fresh, standard, nvml.last)],
        faults=diagnosis.hardware_errors(observe(files.ROOT, None, seconds)),
        untested=_untested(fresh, level, nvml),
    )
