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
    """The table's rule for this OS. An OS that it does not list gets a rule with no packages."""
    return DATA.systems.get(facts.system.name) or SystemRule(facts.system.title)


def packages(config: Config, facts: Facts, branch: int) -> list[PackageRule]:
    """The family's first rule of each kind, in the order in which they are tried."""
    family = system(facts).family
    rules = [
        rule
        for rule in config.tables.packages + DATA.packages
        if rule.family == family and rule.from_branch <= branch
    ]
    chosen = []
    for precompiled in (True, False):
        for arch in (facts.arch, None):
            of_kind = [rule for rule in rules if rule.precompiled == precompiled and rule.arch == arch]
            if of_kind:
                chosen.append(of_kind[0])
    return chosen
