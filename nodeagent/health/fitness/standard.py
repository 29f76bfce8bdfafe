"""What the fitness checks measure this node against: the settings, and what its size should have."""

from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from importlib.resources import files

import msgspec
from msgspec.structs import asdict, replace

from nodeagent.config.schema import Config, Expect, Fitness, FitnessAction, Section
from nodeagent.model.fitness import CheckName


class _Rule(Section, frozen=True):
    names: tuple[str, ...]
    expect: Expect


class _Table(Section, frozen=True):
    sizes: tuple[_Rule, ...]


_DATA = msgspec.toml.decode((files(__package__) / "sizes.toml").read_text(), type=_Table)


@dataclass(frozen=True)
class Standard:
    settings: Fitness = field(default_factory=Fitness)
    expect: Expect = field(default_factory=Expect)  # The size's figures, under those of the settings.
    sku: str | None = None

    def action(self, check: CheckName) -> FitnessAction:
        action: FitnessAction = getattr(self.settings.checks, check)
        return action


def _of_size(sku: str) -> Expect:
    short = sku.lower().removeprefix("standard_").removesuffix("_promo")
    for rule in _DATA.sizes:
        if any(fnmatchcase(short, glob) for glob in rule.names):
            return rule.expect
    return Expect()


def standard_of(config: Config, sku: str | None) -> Standard:
    configured = {key: value for key, value in asdict(config.fitness.expect).items() if value is not None}
    return Standard(config.fitness, replace(_of_size(sku or ""), **configured), sku)
