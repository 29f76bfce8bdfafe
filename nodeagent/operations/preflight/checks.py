"""The checks of `preflight`. Each returns what it found, or raises the failure that bring-up would meet."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace

from nodeagent.allocators.injection import foresight
from nodeagent.azure import size_lookup
from nodeagent.config.schema import Config
from nodeagent.kube import kubelet
from nodeagent.model import paths
from nodeagent.model.errors import Cause, Failure
from nodeagent.nvidia.driver import choice
from nodeagent.nvidia.driver.packages.next_kernel import survives_reboot
from nodeagent.nvidia.presence import shortfall
from nodeagent.operations.preflight import driver_checks, package_checks
from nodeagent.plan import inventory, planner
from nodeagent.plan.plan import Plan
from nodeagent.system import disk
from nodeagent.system.units import systemd


def _warning(cause: Cause, message: str) -> Failure:
    return Failure(cause, message, severity="warning")


def _systemd(config: Config, plan: Plan) -> str:
    return f"it answers, and {paths.SERVICE} is {systemd.unit(paths.SERVICE).state}"


def _gpus(config: Config, plan: Plan) -> str:
    count = len(plan.facts.gpus or ())
    if why := shortfall(count, plan.hardware.expected, plan.hardware.promised_by):
        raise Failure(Cause.GPUS_MISSING, why)
    if problem := driver_checks.gpu_problem(plan):
        raise problem
    return f"{count} on the PCI bus"


def _driver(config: Config, plan: Plan) -> str:
    problem = driver_checks.driver_problem(plan)
    if problem and problem.severity == "error":
        raise problem
    for step in plan.steps:
        if step.role == "install":
            step.refuse_if_absent()
    driver = plan.facts.driver
    if driver.is_mismatched:
        raise Failure(Cause.DRIVER_MISMATCH, str(driver))
    if problem:
        raise problem
    return str(driver)


def _secure_boot(config: Config, plan: Plan) -> str:
    if plan.facts.secure_boot is None:
        return "unknown"
    if not plan.facts.secure_boot:
        return "off"
    return "on" if config.driver.build == "dkms" else "on, so only a signed module is installed"


def _disk(config: Config, plan: Plan) -> str:
    if plan.driver.found or plan.driver.source == "preinstalled":
        return "no driver is to be installed"
    disk.require(disk.SYSEXTS if plan.driver.source == "sysext" else disk.DRIVER)
    return "there is room for the driver"


def _containerd(config: Config, plan: Plan) -> str:
    assert plan.wishes
    try:
        return foresight.runtime_outlook(plan.wishes)
    except Failure as failure:
        if os.geteuid() and failure.cause is Cause.CONTAINERD_FAILED:  # Its files may be for root alone.
            raise _warning(Cause.NOT_ROOT, failure.message) from None
        raise


def _kubelet(config: Config, plan: Plan) -> str:
    unit = systemd.unit(kubelet.unit_name())
    if unit.state == "failed":
        raise _warning(Cause.KUBELET_DOWN, f"{unit.name} has failed")
    return "it runs" if unit.active else "not running; the plugin will follow it"


def _plan(plan: Plan) -> str | Failure:
    """A summary of the plan. It is a warning where a setting is one that no table can vouch for."""
    summary = "; ".join([*plan.story()[:2], *plan.warnings])
    if plan.hardware.kinds and choice.branch_warnings(plan.config, plan.facts):
        return _warning(Cause.NO_DRIVER_FOR_OS, summary)
    if plan.doubts:
        return _warning(plan.doubts[0].cause, summary)
    return summary


def _next_boot(config: Config, plan: Plan) -> str:
    if not systemd.is_enabled(paths.SERVICE):
        raise _warning(
            Cause.AGENT_NOT_RUNNING, f"{paths.SERVICE} is not enabled, so nothing brings the GPUs up"
        )
    return survives_reboot()


_CHECKS: dict[str, Callable[[Config, Plan], str]] = {
    "systemd": _systemd,
    "gpus": _gpus,
    "driver": _driver,
    "secure-boot": _secure_boot,
    "disk": _disk,
    "repositories": package_checks.repositories,
    "packages": package_checks.packages,
    "containerd": _containerd,
    "kubelet": _kubelet,
    "next-boot": _next_boot,
}
NAMES = ("imds", "plan", *_CHECKS)


def run(config: Config, next_boot: bool) -> Iterator[tuple[str, str | Failure]]:
    """Runs the checks that apply here, and yields each one's name with what it found or its failure."""
    planner.refuse_unworkable(config)
    facts = inventory.gather()
    try:
        facts = size_lookup.with_size(config, facts)
        yield "imds", facts.size or "not asked"
    except Failure as failure:
        if size_lookup.needs_size(config, facts):
            yield "imds", failure
        else:
            yield "imds", _warning(failure.cause, failure.message)
    try:
        # The checks rehearse the install of a new driver or allocator, not the old one that serves meanwhile.
        plan = planner.plan(config, replace(facts, driver_has_worked=False, last_allocator=None))
    except Failure as failure:
        yield "plan", failure
        return
    yield "plan", _plan(plan)
    for name, check in _CHECKS.items():
        if name == "next-boot" and not next_boot:
            continue
        if name != "systemd" and not plan.hardware.kinds:
            continue
        try:
            yield name, check(plan.config, plan)
        except (Failure, OSError) as error:
            yield name, Failure.of(error)
