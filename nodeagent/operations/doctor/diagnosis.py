"""From all that was observed to the root cause, with its consequences folded under it."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from nodeagent.health import checks, faults
from nodeagent.health.findings import Finding, Level
from nodeagent.model.errors import Cause, ErrorDocument, Failure
from nodeagent.model.facts import Driver, Facts
from nodeagent.model.status import PAUSED_PREFIX
from nodeagent.nvidia.kernel import rules
from nodeagent.nvidia.kernel.rules import Obstacle
from nodeagent.nvidia.presence import shortfall
from nodeagent.operations.doctor.observations import Expectation, Observations, Probes
from nodeagent.plan import features


def _reported(error: ErrorDocument, severity: Level = "error") -> Finding:
    return Finding(severity, Cause.named(error["name"]), error["message"])


def _finding(obstacle: Obstacle) -> Finding:
    severity: Level = "error" if obstacle.blocks else "warning"
    return Finding(severity, obstacle.cause, obstacle.message, obstacle.pci, evidence=list(obstacle.evidence))


def _with_unstarted_gpus(seen: Observations, roots: list[Finding]) -> list[Finding]:
    """Adds the first cause for each GPU that did not start, unless a fault of its hardware explains that."""
    faulty = {each.pci: each for each in roots if each.pci and each.severity == "error"}
    probes, added = seen.probes, []
    for each in rules.first_for_each_gpu(
        seen.complaints, seen.facts, probes.survey, seen.ignored, probes.obstacles
    ):
        if each.pci and each.pci in faulty:
            faulty[each.pci].evidence.append(each.message)
        else:
            added.append(_finding(each))
    return roots + added


def _hardware(seen: Observations) -> Iterator[Finding]:
    """One finding for each GPU: its worst fault, with the others as evidence."""
    results = checks.run(seen.snapshot, features.WARNINGS)
    before = seen.boots[:-1] if seen.boots else []
    standing = [fault for fault in seen.noted if faults.lasts(fault)] + results.faults
    earlier = [fault for fault in seen.earlier if faults.lasts(fault)] + [
        replace(fault, boot_id=str(number))
        for number, boot in enumerate(before)
        for fault in faults.in_log(boot.tally.seen, seen.settings)
    ]
    by_gpu: dict[str | None, Finding] = {}
    unique = list({(fault.pci, fault.name): fault for fault in standing}.values())
    for fault, failure in faults.verdicts(unique, earlier, seen.settings):
        if first := by_gpu.get(fault.pci):
            first.evidence.append(failure.message)
        else:
            by_gpu[fault.pci] = Finding("error", failure.cause, failure.message, fault.pci, fault.xid)
    yield from by_gpu.values()
    for fault in {each.pci: each for each in earlier if each.pci not in by_gpu and each.spoils_gpu}.values():
        why = f"in an earlier boot, {faults.words(fault)}"
        yield Finding("warning", Cause.GPU_SUSPECT, why, fault.pci, fault.xid)
    yield from results.remarks


def versions(driver: Driver, probes: Probes) -> str:
    return f"{driver} · fabric manager {probes.fabric_manager or 'none'}"


def _driver(seen: Observations, facts: Facts, expectation: Expectation) -> Iterator[Finding]:
    driver = facts.driver
    side_by_side = versions(driver, seen.probes)
    changed = [f"changed by {seen.transaction}"] if seen.transaction else []
    owners = [gpu for gpu in facts.gpus or () if gpu.rival and gpu.address not in seen.ignored]
    if owners:
        why = f"{owners[0].rival} owns {', '.join(gpu.address for gpu in owners)}"
        yield Finding("error", Cause.GPU_CLAIMED, why, owners[0].address)
    if expectation.unsuitable:
        yield Finding("error", Cause.IMPOSSIBLE_DRIVER, expectation.unsuitable, evidence=[side_by_side])
    for obstacle in seen.probes.obstacles:
        if not obstacle.pci:
            finding = _finding(obstacle)
            if obstacle.cause is Cause.DRIVER_FILES_MISSING:
                finding.evidence += changed
            yield finding
    # What the kernel said of a module that is gone explains nothing now.
    if driver.loaded or driver.on_disk or not driver.library:
        yield from map(_finding, rules.of_driver(seen.complaints, facts, seen.modules))
    if not driver.loaded:
        cause = Cause.DRIVER_LOAD_FAILED
        why = "the driver is installed, and is not loaded" if driver.on_disk else "no driver is installed"
        if driver.library and not driver.on_disk:
            cause, why = Cause.NO_KERNEL_PACKAGE, f"the kernel {facts.kernel} has no NVIDIA module"
        yield Finding("error", cause, why, evidence=[side_by_side, *changed])
    elif driver.is_mismatched:
        futile = driver.on_disk and driver.on_disk.version != driver.library
        evidence = [*changed, "a reboot will not help"] if futile else changed
        yield Finding("error", Cause.DRIVER_MISMATCH, side_by_side, evidence=evidence)
    elif seen.probes.fabric_manager not in (None, driver.loaded.version) and (
        Cause.FABRIC_MANAGER_FAILED in expectation.units.values()
    ):
        yield Finding("error", Cause.NO_MATCHING_VERSION, side_by_side, evidence=changed)
    elif driver.on_disk and driver.on_disk.version != driver.loaded.version:
        why = f"{side_by_side}; the next boot loads the other module"
        yield Finding("warning", Cause.DRIVER_MISMATCH, why, evidence=changed)


def _services(seen: Observations, expectation: Expectation, vouched: bool) -> Iterator[Finding]:
    probes = seen.probes
    for error in filter(None, (probes.nvml_error, *probes.check_errors)):
        # A bundle's probes had little time, and a daemon that was content had seen an answer in more.
        is_late = error["name"] in (Cause.NVML_HUNG.label, Cause.CHECK_OVERDUE.label)
        yield _reported(error, "warning" if is_late and vouched and not seen.is_live else "error")
    yield from checks.run(seen.snapshot).outages
    if probes.cuda_error:
        yield _reported(probes.cuda_error)
    wanted = len(probes.survey.gpus) if probes.survey else 0
    if probes.listed is not None and probes.listed < wanted:
        yield Finding("error", Cause.DEVICE_PLUGIN_FAILED, f"kubelet lists {probes.listed} of {wanted} GPUs")


def _software(seen: Observations, facts: Facts, expectation: Expectation) -> list[Finding]:
    """In the order of the bring-up, so that the first error is the cause of the rest."""
    status = seen.status
    watched = bool(status and status["state"] != "stopped")
    seen_here = ("health", "configuration") if seen.probes.configuration_error else ("health",)
    steps = [step for step in status["steps"] if step["role"] not in seen_here] if status and watched else []
    told = [
        _reported(error, "warning" if step["state"] == "warning" else "error")
        for step in steps
        if (error := step["error"])
    ]
    own = list(_driver(seen, facts, expectation))
    down = [
        Finding("error", cause, seen.probes.down[unit])
        for unit, cause in expectation.units.items()
        if unit in seen.probes.down
    ]
    probed = list(_services(seen, expectation, vouched=bool(status and status["state"] == "ready")))
    if error := seen.probes.runtime_error:
        probed.append(_reported(error))
    if (warning := seen.probes.runtime_warning) and warning["name"] not in {
        each.cause.label for each in told
    }:
        probed.append(_reported(warning, "warning"))
    awaits_reboot = any(each.cause is Cause.REBOOT_REQUIRED for each in told)
    if not facts.driver.loaded and (awaits_reboot or not facts.driver.on_disk):
        return [*told, *own, *down, *probed]  # The daemon knows why there is no driver.
    # NVML's failure is what stops the units. But the daemon gives it more time, so its verdict comes first.
    hung = [each for each in probed if each.cause.code == Cause.NVML_HUNG.code]
    slow = any(each.cause is Cause.NVML_HUNG for each in hung)
    first = [*told, *hung] if slow else [*hung, *told]
    return [*own, *first, *down, *(each for each in probed if each not in hung)]


def _fold(roots: list[Finding], chain: list[Finding]) -> list[Finding]:
    kept, told = list(roots), {each.cause.code for each in roots if each.severity == "error"}
    for finding in chain:
        errors = [each for each in kept if each.severity == "error"]
        if finding.severity != "error" or not errors:
            kept.append(finding)
        elif finding.cause.code not in told:
            errors[0].consequences.append(f"{finding.cause.meaning}: {finding.message}")
        told |= {finding.cause.code} if finding.severity == "error" else set()
    return sorted(kept, key=lambda finding: ("error", "warning", "info").index(finding.severity))


def diagnose(seen: Observations) -> list[Finding]:
    findings = _diagnose(seen)
    status = seen.status
    is_explained = any(each.severity == "error" for each in findings)
    if seen.is_live and status and status["state"] != "stopped" and status["error"] and not is_explained:
        return [_reported(status["error"]), *findings]  # The daemon has looked for longer.
    return findings


def _diagnose(seen: Observations) -> list[Finding]:
    facts, expectation = seen.facts, seen.expectation
    roots = [finding for finding in _hardware(seen) if finding.pci not in seen.ignored]
    roots += [Finding("warning", Cause.GPU_IGNORED, text) for text in seen.about_ignored]
    if error := seen.probes.configuration_error:
        roots.append(_reported(error))
    if not facts or (facts.gpus is None and not facts.driver.loaded):
        said = rules.of_driver(seen.complaints, None)
        return _fold(_with_unstarted_gpus(seen, roots), list(map(_finding, said)))
    if isinstance(expectation, Failure):
        return _fold(roots, [Finding("error", expectation.cause, expectation.message)])
    if not expectation and facts.gpus:
        return _fold(roots, [])  # The agent has been told to leave these GPUs alone.
    if not expectation:
        said = rules.of_driver(seen.complaints, facts, seen.modules) if facts.driver.loaded else iter(())
        in_files = [each for each in seen.probes.obstacles if facts.driver.loaded]
        return _fold(_with_unstarted_gpus(seen, roots), list(map(_finding, (*in_files, *said))))
    # With the wrong library NVML cannot tell whether a GPU still fails, so the library comes first.
    wrong_library = facts.driver.loaded and facts.driver.library != facts.driver.loaded.version
    if not (expectation.unsuitable or wrong_library):
        roots = _with_unstarted_gpus(seen, roots)
    count, chain = len(facts.gpus or ()), _software(seen, facts, expectation)
    if facts.gpus is not None and (why := shortfall(count, expectation.gpus, expectation.promised_by)):
        chain.insert(0, Finding("error", Cause.GPUS_MISSING, why))
    for gpu in facts.gpus or ():
        if gpu.reserved and gpu.address not in seen.ignored:
            chain.append(
                Finding("warning", Cause.GPU_CLAIMED, f"{gpu.driver} owns {gpu.address}", gpu.address)
            )
    if (
        seen.status
        and seen.status["state"] == "stopped"
        and not seen.status["steps"]
        and facts.driver == Driver()
    ):
        chain.insert(0, Finding("error", Cause.AGENT_NOT_RUNNING, "it has not brought this node up"))
    elif seen.status and seen.status["state"] == "stopped":
        chain.append(Finding("warning", Cause.AGENT_NOT_RUNNING, "nothing repairs or watches this node"))
    elif seen.status and seen.status["state"] == "paused":
        undone = [step["message"] for step in seen.status["steps"] if step["heldByPause"]]
        why = undone[0].removeprefix(PAUSED_PREFIX) if undone else "nothing is repaired"
        chain.insert(0, Finding("error" if undone else "warning", Cause.PAUSED, why))
    findings = _fold(roots, chain)
    if wrong_library and not expectation.unsuitable:
        return _fold(_with_unstarted_gpus(seen, findings), [])
    return findings


def _unknown(seen: Observations) -> list[str]:
    parts = {"the kernel's log": seen.boots is not None}
    if seen.facts:
        parts = {"the PCI bus": seen.facts.gpus is not None} | (parts if seen.expectation else {})
        parts |= {"NVML": seen.probes.survey is not None} if seen.expectation else {}
        parts |= {"the units": not seen.probes.units_unknown}
    return [name for name, known in parts.items() if not known]


def document(seen: Observations, findings: list[Finding]) -> dict[str, Any]:
    driver = seen.facts.driver if seen.facts else None
    # A copy of a host's files never has NVML. A live host on which it is silent is not known to be well.
    nothing = seen.boots is None and not (seen.facts and seen.facts.gpus is not None)
    blind = seen.probes.nvml_error or seen.probes.units_unknown or nothing
    if seen.is_live and seen.expectation and seen.probes.survey is None:
        blind = True
    return {
        "healthy": not (blind or any(each.severity == "error" for each in findings)),
        "findings": [each.document() for each in findings],
        "versions": {
            "loaded": driver.loaded.version if driver and driver.loaded else None,
            "onDisk": driver.on_disk.version if driver and driver.on_disk else None,
            "library": driver.library if driver else None,
            "fabricManager": seen.probes.fabric_manager,
        },
        "unknown": _unknown(seen),
    }
