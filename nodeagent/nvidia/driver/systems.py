"""The operating systems and their packages, with the configuration's own rules tried first."""

from importlib.resources import files
from typing import Literal

import msgspec

from nodeagent.config.schema import (
    Config,
    Family,
    Images,
    PackageRule,
    Repositories,
    Runfile,
    Section,
    Sysexts,
)
from nodeagent.model.facts import Facts

Publisher = Literal["nvidia", "microsoft"]


class SystemRule(Section, frozen=True):
    title: str
    family: Family | None = None
    codename: str = ""
    branch: int = 580
    oldest_branch: int = 0  # The oldest that its built-in repositories have.
    grid_branch: int = 0  # The newest GRID that the OS builds itself.
    runfiles: bool = False
    sysexts: bool = False
    sysext_repository: str | None = None
    allocator_packages: bool = False
    repositories: Repositories = Repositories()

    @property
    def publisher_of_plugins(self) -> Publisher:
        return "microsoft" if self.allocator_packages else "nvidia"

    @property
    def manager(self) -> Literal["apt", "dnf"]:
        return "apt" if self.family in ("ubuntu", "debian") else "dnf"


class _Table(Section, frozen=True):
    systems: dict[str, SystemRule]
    packages: tuple[PackageRule, ...]
    toolkit: str
    open_only_from_branch: int
    apt: Repositories
    dnf: Repositories
    sysext: Sysexts
    images: Images
    runfiles: tuple[Runfile, ...]


DATA = msgspec.toml.decode((files(__package__) / "systems.toml").read_text(), type=_Table)


def system(facts: Facts) -> SystemRule:
    return DATA.systems.get(facts.system.name) or SystemRule(facts.system.title)


def packages(config: Config, facts: Facts, branch: int) -> list[PackageRule]:
    """The family's first rule of each kind, in the order in which they are tried."""
    rules = config.tables.packages + DATA.packages
    rules = tuple(r for r in rules if r.family == system(facts).family and r.from_branch <= branch)
    kinds = [(precompiled, arch) for precompiled in (True, False) for arch in (facts.arch, None)]
    return [rule for kind in kinds for rule in [r for r in rules if (r.precompiled, r.arch) == kind][:1]]
