"""Look-ups in data/, with the configuration's own rules tried first."""

import re
import tomllib
from dataclasses import dataclass
from fnmatch import fnmatchcase
from importlib.resources import files
from typing import Any, Literal, TypeVar

import msgspec

from nodeagent.config.schema import (
    Config,
    Family,
    GpuRule,
    Images,
    PackageRule,
    Repositories,
    Runfile,
    Section,
    SizeRule,
    Sysexts,
)
from nodeagent.model.facts import Facts, Module, branch_of
from nodeagent.system.packages.repository import Repository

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


class Extras(Section, frozen=True):
    """Package names, by family."""

    gds: dict[str, str]
    gdrcopy: dict[str, str]
    dcgm: tuple[str, ...]
    exporter: dict[str, str]  # By repository.
    nscq: str
    nvsdm: str


class _Data(Section, frozen=True):
    sizes: tuple[SizeRule, ...]
    gpus: tuple[GpuRule, ...]
    newest_branch: int
    branches: frozenset[int]
    systems: dict[str, SystemRule]
    packages: tuple[PackageRule, ...]
    toolkit: str
    open_only_from_branch: int
    extras: Extras
    apt: Repositories
    dnf: Repositories
    sysext: Sysexts
    images: Images
    runfiles: tuple[Runfile, ...]


def _read() -> _Data:
    merged: dict[str, Any] = {}
    for name in ("sizes", "gpus", "systems"):
        merged |= tomllib.loads((files(__package__) / "data" / f"{name}.toml").read_text())
    return msgspec.convert(merged, _Data)


DATA = _read()
S = TypeVar("S", bound=Section)


def first_set(rules: list[S]) -> S:
    """One rule in which each field comes from the first of `rules` that sets it."""
    fields = {
        k: v for rule in reversed(rules) for k, v in msgspec.structs.asdict(rule).items() if v is not None
    }
    return type(rules[0])(**fields)


def _covers(ranges: tuple[str, ...], number: int) -> bool:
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
    rule = first_set([rule for rule in config.tables.gpus + DATA.gpus if _covers(rule.ids, device)])
    return Gpu(
        name=rule.model or f"10de:{device:04x}",
        architecture=rule.architecture or "",
        listed=rule.model is not None,
        modules=rule.modules or ("open",),
        min_branch=rule.min_branch or 0,
        max_branch=rule.max_branch or 9999,
        virtual=_covers(rule.vgpu_subsystems or (), subsystem),
        grid_branch=rule.grid_branch or 580,
        fabric_manager=bool(rule.fabric_manager),
        external_fabric=bool(rule.external_fabric),
        module_options=rule.module_options or "",
        mig_profiles=rule.mig_profiles,
        usual_mig_profiles=rule.usual_mig_profiles or (),
    )


def known_branches(config: Config) -> set[int]:
    """NVIDIA's driver branches, and each one that the configuration's own tables and sources name."""
    named = [b for rule in config.tables.gpus for b in (rule.min_branch, rule.max_branch, rule.grid_branch)]
    named += [rule.from_branch for rule in config.tables.packages]
    named += [branch_of(runfile.version) for runfile in config.sources.runfiles]
    return {*DATA.branches, *filter(None, named)}


def size(config: Config, name: str) -> tuple[SizeRule | None, int | None]:
    """The size's family if it is one of NVIDIA's, and its number of GPUs where that is known."""
    short = name.lower().removeprefix("standard_").removesuffix("_promo")
    for rule in config.tables.sizes + DATA.sizes:
        if any(fnmatchcase(short, glob.lower().removeprefix("standard_")) for glob in rule.names):
            cores = re.search("[0-9]+", short)
            return (rule, dict(rule.gpus).get(int(cores[0])) if cores else None) if rule.nvidia else (None, 0)
    return None, 0


def sold_as_vgpu(config: Config, device: int) -> bool:
    rules = config.tables.sizes + DATA.sizes
    return any(rule.grid == "required" and int(rule.device or "0", 16) == device for rule in rules)


def system(facts: Facts) -> SystemRule:
    return DATA.systems.get(facts.system.name) or SystemRule(facts.system.title)


def packages(config: Config, facts: Facts, branch: int) -> list[PackageRule]:
    """The family's first rule of each kind, in the order in which they are tried."""
    rules = config.tables.packages + DATA.packages
    rules = tuple(r for r in rules if r.family == system(facts).family and r.from_branch <= branch)
    kinds = [(precompiled, arch) for precompiled in (True, False) for arch in (facts.arch, None)]
    return [rule for kind in kinds for rule in [r for r in rules if (r.precompiled, r.arch) == kind][:1]]


def repository(config: Config, facts: Facts, name: Publisher) -> Repository:
    rule = system(facts)
    named, default = (getattr(sources, rule.manager) for sources in (config.sources, DATA))
    source = first_set([getattr(repositories, name) for repositories in (named, rule.repositories, default)])
    values = {
        "distro": re.sub("[-.]", "", facts.system.name),
        "release": facts.system.name.partition("-")[2],
        "codename": rule.codename,
        "arch": "sbsa" if facts.arch == "aarch64" and rule.family != "azurelinux" else facts.arch,
    }

    def fill(text: str) -> str:
        return re.sub(r"\{(\w+)\}", lambda match: values.get(match[1], match[0]), text)

    return Repository(
        name=name,
        url=fill(source.url).rstrip("/"),
        named=bool(getattr(named, name).url),
        suite=fill(source.suite or ""),
        components=source.components or (),
        key_url=fill(source.key_url),
        fingerprints=tuple(text.replace(" ", "").upper() for text in source.fingerprints),
    )
