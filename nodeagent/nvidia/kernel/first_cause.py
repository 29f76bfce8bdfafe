"""Turns a module that did not load, or GPUs that did not start, into the failure that says why."""

from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from nodeagent.model.errors import Cause, Failure, Severity
from nodeagent.model.facts import PciDevice
from nodeagent.nvidia.kernel import modprobe_rules, rules
from nodeagent.nvidia.kernel.complaints import Complaints, may_concern_nvidia
from nodeagent.nvidia.kernel.obstacles import of_bar
from nodeagent.nvidia.kernel.rules import Obstacle
from nodeagent.system import kernel_log

_GPUS_NAMED = 8
_LONGEST_QUOTE = 600
_WHOLE_LOG = -1  # A position before the log's first line.


def _lines(after: int) -> list[str]:
    """The kernel's lines about NVIDIA, without Xids. Empty where its log cannot be read."""
    with suppress(OSError):
        return [
            text
            for position, text in kernel_log.records()
            if position > after and may_concern_nvidia(text) and "Xid" not in text
        ]
    return []


def _complaints(lines: list[str]) -> Complaints:
    said = Complaints()
    for line in lines:
        said.read(line)
    return said


def _in_words(found: Sequence[Obstacle]) -> str:
    """Each GPU's cause. GPUs that fail alike are told once."""
    alike: dict[str, list[Obstacle]] = {}
    for each in found:
        alike.setdefault(each.name, []).append(each)
    parts = []
    for first, *others in alike.values():
        addresses = [each.pci for each in others if each.pci][:_GPUS_NAMED]
        parts.append(f"{first.message}; likewise {', '.join(addresses)}" if addresses else first.message)
    return "; ".join(parts)


def of_load(module: str, said_by_modprobe: str, after: int, ignored: frozenset[str]) -> Failure:
    """Why `modprobe MODULE` loaded nothing. `after` is the position of the kernel's log before it ran."""
    if (setting := modprobe_rules.disabling(module, loaded=False)) and setting.blocks:
        return setting.failure()
    lines = _lines(after)
    said = _complaints(lines)
    found = [
        *rules.of_gpus(said, devices=(), survey=None, ignored=ignored),
        *rules.of_driver(said, facts=None),
    ]
    if not found:
        why = said_by_modprobe or f"modprobe succeeded, and {module} is not loaded"
        if lines:
            why += f"; the kernel says: {' '.join(lines)[:_LONGEST_QUOTE]}"
        return Failure(Cause.DRIVER_LOAD_FAILED, why)
    # Error 46 is the planner's refusal, whose remedy has been taken by the time that a module is tried.
    cause = Cause.DRIVER_LOAD_FAILED if found[0].cause is Cause.UNSIGNED_MODULE else found[0].cause
    return Failure(cause, f"{_in_words(found)}; {said_by_modprobe}")


def _of_each(gpus: Sequence[PciDevice]) -> tuple[list[Obstacle], list[Obstacle]]:
    """For GPUs that NVML lacks: the causes that the kernel's log gives, and the best guess for the rest."""
    said = _complaints(_lines(_WHOLE_LOG))
    addresses = {gpu.address for gpu in gpus}
    logged = [
        each for each in rules.of_gpus(said, devices=(), survey=None, ignored=()) if each.pci in addresses
    ]
    explained = {each.pci for each in logged}
    bars = [bar for gpu in gpus if (bar := of_bar(gpu))]
    return logged, [rules.unserved(gpu, said, bars) for gpu in gpus if gpu.address not in explained]


def logged_obstacles(gpus: Sequence[PciDevice]) -> list[Obstacle]:
    """What the kernel has said of these GPUs, for `preflight`, which does not ask NVML.

    A GPU that the driver took and could not start is only a warning, because it may have started since.
    """
    by_address = {gpu.address: gpu for gpu in gpus}
    return [
        replace(each, blocks=each.blocks and by_address[each.pci].driver is None)
        for each in rules.of_gpus(_complaints(_lines(_WHOLE_LOG)), gpus, survey=None, ignored=())
        if each.pci and each.pci in by_address
    ]


def of_missing_gpus(missing: Sequence[PciDevice], answering: int) -> Failure:
    """Why NVML lacks these GPUs. The GPUs that answer go on being served."""
    logged, guessed = _of_each(missing)
    found = logged + guessed
    severity: Severity = "degraded" if answering else "error"
    why = f"the driver has {answering} of {answering + len(missing)} GPUs; {_in_words(found)}"
    return Failure(found[0].cause, why, severity=severity)


def explain(symptom: Failure, gpus: Sequence[PciDevice]) -> Failure:
    """The cause of a daemon's or NVML's failure: the kernel's if it gave up on every GPU, else `symptom`."""
    logged, guessed = _of_each(gpus)
    if not logged or guessed:
        return symptom
    return Failure(logged[0].cause, f"{_in_words(logged)}; so {symptom.message}")
