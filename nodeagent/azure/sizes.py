"""Azure's VM sizes, with the configuration's own rules tried first."""

import re
from fnmatch import fnmatchcase
from importlib.resources import files

import msgspec

from nodeagent.config.schema import Config, Section, SizeRule


class _Table(Section, frozen=True):
    sizes: tuple[SizeRule, ...]


DATA = msgspec.toml.decode((files(__package__) / "sizes.toml").read_text(), type=_Table)


def size(config: Config, name: str) -> tuple[SizeRule | None, int | None]:
    """The size's family if it is one of NVIDIA's, and its number of GPUs where that is known."""
    short = name.lower().removeprefix("standard_").removesuffix("_promo")
    for rule in config.tables.sizes + DATA.sizes:
        if not any(fnmatchcase(short, glob.lower().removeprefix("standard_")) for glob in rule.names):
            continue
        if not rule.nvidia:
            return None, 0
        cores = re.search("[0-9]+", short)
        if not cores:
            return rule, None
        gpus_by_cores = dict(rule.gpus)
        return rule, gpus_by_cores.get(int(cores.group()))
    return None, 0


def sold_as_vgpu(config: Config, device: int) -> bool:
    """Whether some VM size has the GPU with this PCI device id as a vGPU, which needs the GRID driver."""
    rules = config.tables.sizes + DATA.sizes
    return any(rule.grid == "required" and int(rule.device or "0", 16) == device for rule in rules)
