"""Which MIG settings the tables rule out. The step checks the rest against NVML, before any change."""

import re
from collections.abc import Sequence

from nodeagent.config.schema import Config
from nodeagent.features.mig import layouts
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.gpus import Profile
from nodeagent.nvidia.gpu_table import Gpu
from nodeagent.nvidia.hardware import Hardware

_MOST_SLICES = 7
_MEMORY_PARTS = 8
_NAMING_MARGIN = 0.1  # Drivers have named one profile 1g.23gb and 1g.24gb, and another 3g.93gb and 3g.95gb.


def _refuse(why: str) -> Failure:
    return Failure(Cause.IMPOSSIBLE_MIG, why)


def _figures(name: str) -> list[int]:
    """The slices, and the gigabytes if the name has them."""
    return [int(figure) for figure in re.findall("[0-9]+", name)]


def _listed(names: Sequence[str]) -> str:
    more = f" + {len(names) - _MEMORY_PARTS} more" if len(names) > _MEMORY_PARTS else ""
    return " + ".join(names[:_MEMORY_PARTS]) + more


def _lookalike(name: str, profiles: Sequence[Profile]) -> Profile | None:
    """The profile that another driver may give this name, or of which it may be a variant such as +gfx."""
    slices, *memory = _figures(name)
    for profile in profiles:
        gigabytes = layouts.gigabytes(profile)
        is_near = bool(memory) and abs(memory[0] - gigabytes) <= gigabytes * _NAMING_MARGIN
        if _figures(profile.name)[0] == slices and is_near:
            return profile
    return None


def _check_layout(names: Sequence[str], kind: Gpu) -> list[str]:
    is_exact = kind.mig_profiles is not None
    table = kind.mig_profiles or kind.usual_mig_profiles
    if not table:
        return []
    profiles = [Profile(name.lower().removeprefix("mig")) for name in table]
    sizes, warnings = [], []
    for name in names:
        try:
            profile = layouts.resolve(name, profiles)
        except Failure:
            if is_exact or not (similar := _lookalike(name, profiles)):
                raise
            profile = similar
            warnings.append(
                f"no table lists MIG profile {name} for {kind.name}, so only the node's driver can tell; "
                f"the nearest is {similar.name}"
            )
        sizes.append(layouts.gigabytes(profile))
    # Names are rounded up, so that those of a full GPU can add up to more than its memory.
    memory = max(map(layouts.gigabytes, profiles))
    if sum(round(_MEMORY_PARTS * size / memory) for size in sizes) > _MEMORY_PARTS:
        raise _refuse(f"{_listed(names)} do not fit on one GPU: they need {sum(sizes)} GB of {memory}")
    return warnings


def check(config: Config, hardware: Hardware) -> list[str]:
    """Raises Failure for settings that cannot work, and returns a warning for each doubtful profile."""
    mig, count = config.mig, max(hardware.count or 0, hardware.expected or 0)
    if count and (beyond := [index for rule in mig.gpus for index in rule.indices if index >= count]):
        raise _refuse(f"mig.gpus names GPU {beyond[0]}, and there are {count}")
    wanted = [names for names in map(layouts.names_of, mig.rules) if names]
    if not (wanted and hardware.kinds):
        return []
    for names in wanted:
        if sum(_figures(name)[0] for name in names) > _MOST_SLICES:
            raise _refuse(f"{_listed(names)} are more than a GPU's {_MOST_SLICES} slices")
    if len(hardware.kinds) > 1:
        return []  # Only NVML knows which index is which GPU.
    [kind] = hardware.kinds
    sold_as_vgpu = not hardware.usable and hardware.family is not None and hardware.family.grid == "required"
    if kind.virtual or sold_as_vgpu:
        raise _refuse("a vGPU has no MIG")
    if kind.mig_profiles == ():
        raise _refuse(f"{kind.name} has no MIG")
    return list(dict.fromkeys(warning for names in wanted for warning in _check_layout(names, kind)))
