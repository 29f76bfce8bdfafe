"""The labels that GPU Feature Discovery would set, in its formats. No I/O."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from nodeagent.allocators.sharing import Strategy
from nodeagent.config.schema import TimeSlicing
from nodeagent.model.gpus import Gpu, Survey

_MODES = {"0x030200": "compute", "0x030000": "graphics"}
# Each family's first compute capability.
_FAMILIES = {
    (3, 0): "kepler",
    (5, 0): "maxwell",
    (6, 0): "pascal",
    (7, 0): "volta",
    (7, 5): "turing",
    (8, 0): "ampere",
    (8, 9): "ada-lovelace",
    (9, 0): "hopper",
    (10, 0): "blackwell",
    (12, 0): "blackwell",
    (13, 0): "rubin",
}


@dataclass(frozen=True)
class Board:
    product: str
    classes: frozenset[str]
    vgpu_host: tuple[str, str] | None


def _value(text: object) -> str:
    """One label that is too long, or ends in a dot, would have the API server refuse them all."""
    return "-".join(re.sub(r"[^A-Za-z0-9_. -]", "", str(text)).split())[:63].strip("-_.")


def _resource(
    name: str, product: str, count: int, slicing: TimeSlicing | None, rest: Mapping[str, object]
) -> dict[str, object]:
    replicas = slicing.replicas if slicing else 0
    shared = slicing and replicas > 1
    if slicing and shared and not slicing.rename_by_default:
        product += "-SHARED"
    values = {
        "product": product,
        "count": count,
        "replicas": replicas,
        "sharing-strategy": "time-slicing" if shared else "none",
    }
    return {f"{name}.{key}": value for key, value in (values | dict(rest)).items()}


def _whole(gpu: Gpu, count: int, slicing: TimeSlicing) -> dict[str, object]:
    major, minor = gpu.capability
    families = [name for first, name in _FAMILIES.items() if first[0] == major and first[1] <= minor]
    rest = {"family": (families or ["undefined"])[-1], "compute.major": major, "compute.minor": minor}
    rest |= {"memory": gpu.memory_mib} if gpu.memory_mib else {}
    return _resource("gpu", gpu.name, count, None if gpu.mig else slicing, rest)


def labels(survey: Survey, board: Board, strategy: Strategy, slicing: TimeSlicing) -> dict[str, str]:
    major, minor, revision = [*survey.version.split("."), ""][:3]
    cuda = {"major": survey.cuda // 1000, "minor": survey.cuda % 1000 // 10}
    found: dict[str, object] = {
        "cuda.driver-version.full": survey.version,
        "cuda.driver-version.revision": revision,
        "cuda.driver.rev": revision,
        "cuda.runtime-version.full": "{major}.{minor}".format(**cuda),
        "gpu.machine": board.product or "unknown",
        "gpu.mode": _MODES.get(min(board.classes), "unknown") if len(board.classes) == 1 else "unknown",
        "mig.capable": str(any(gpu.mig is not None for gpu in survey.gpus)).lower(),
        "mps.capable": "false",
        "vgpu.present": str(board.vgpu_host is not None).lower(),
    }
    for form in ("", "-version"):
        found |= {f"cuda.driver{form}.major": major, f"cuda.driver{form}.minor": minor}
        found |= {f"cuda.runtime{form}.{part}": number for part, number in cuda.items()}
    if board.vgpu_host:
        found["vgpu.host-driver-version"], found["vgpu.host-driver-branch"] = board.vgpu_host
    if len(cliques := {gpu.clique for gpu in survey.gpus if gpu.clique}) == 1:
        found["gpu.clique"] = min(cliques)
    models = Counter(gpu.name for gpu in survey.gpus)
    for gpu in sorted(survey.gpus, key=lambda gpu: not gpu.mig):  # One that is whole has the last word.
        found |= _whole(gpu, models[gpu.name], slicing)
    if strategy != "none":
        found["mig.strategy"] = strategy
        slices = [(gpu, each) for gpu in survey.gpus for each in gpu.slices if each.uuid]
        counts = Counter(each.label for _, each in slices)
        for gpu, each in slices:
            name = "gpu" if strategy == "single" else f"mig-{each.label}"
            found |= _resource(
                name, f"{gpu.name} MIG {each.label}", counts[each.label], slicing, each.attributes
            )
    return {f"nvidia.com/{key}": _value(value) for key, value in found.items()}
