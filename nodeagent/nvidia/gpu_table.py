"""What is known of each GPU by its PCI id, with the configuration's own rules tried first."""

from dataclasses import dataclass
from importlib.resources import files

import msgspec

from nodeagent.config.rules import first_set
from nodeagent.config.schema import (
    Config,
    GpuRule,
    Section,
)
from nodeagent.model.facts import Module, branch_of

_NO_LAST_BRANCH = 9999
_DEFAULT_GRID_BRANCH = 580


class _Table(Section, frozen=True):
    gpus: tuple[GpuRule, ...]
    newest_branch: int
    branches: frozenset[int]


DATA = msgspec.toml.decode((files(__package__) / "gpus.toml").read_text(), type=_Table)


def _covers(ranges: tuple[str, ...], number: int) -> bool:
    """Whether the number is in one of the ranges, each a hexadecimal id or two: 2330, or 2300-23ff."""
    return any(int(span[:4], 16) <= number <= int(span[-4:], 16) for span in ranges)


@dataclass(frozen=True)
class Gpu:
    name: str
    architecture: str
    listed: bool
    modules: tuple[Module, ...]
    min_branch: int
    max_branch: int
    virtual: bool
    grid_branch: int
    fabric_manager: bool
    external_fabric: bool
    module_options: str
    mig_profiles: tuple[str, ...] | None
    usual_mig_profiles: tuple[str, ...]


def gpu(config: Config, device: int, subsystem: int = 0) -> Gpu:
    """What the tables say of the GPU with these PCI ids."""
    rule = first_set([rule for rule in config.tables.gpus + DATA.gpus if _covers(rule.ids, device)])
    return Gpu(
        name=rule.model or f"10de:{device:04x}",
        architecture=rule.architecture or "",
        listed=rule.model is not None,
        modules=rule.modules or ("open",),
        min_branch=rule.min_branch or 0,
        max_branch=rule.max_branch or _NO_LAST_BRANCH,
        virtual=_covers(rule.vgpu_subsystems or (), subsystem),
        grid_branch=rule.grid_branch or _DEFAULT_GRID_BRANCH,
        fabric_manager=bool(rule.fabric_manager),
        external_fabric=bool(rule.external_fabric),
        module_options=rule.module_options or "",
        mig_profiles=rule.mig_profiles,
        usual_mig_profiles=rule.usual_mig_profiles or (),
    )


def known_branches(config: Config) -> set[int]:
    """NVIDIA's driver branches, and each one that the configuration's own tables and sources name."""
    named: list[int | None] = []
    for gpu_rule in config.tables.gpus:
        named += [gpu_rule.min_branch, gpu_rule.max_branch, gpu_rule.grid_branch]
    named += [rule.from_branch for rule in config.tables.packages]
    named += [branch_of(runfile.version) for runfile in config.sources.runfiles]
    return {*DATA.branches, *filter(None, named)}
