"""MIG layouts: from the names that people write to instances in their places. No I/O."""

import re
from collections.abc import Sequence

from nodeagent.config.schema import Mig, MigRule
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.gpus import Profile

Placed = tuple[Profile, tuple[int, int]]


def rule_for(mig: Mig, index: int) -> MigRule:
    return next((rule for rule in mig.gpus if index in rule.indices), mig.rules[-1])


def names_of(rule: MigRule) -> tuple[str, ...]:
    """Empty for a GPU that stays whole."""
    return (rule.profile,) if rule.profile and rule.profile.lower() != "none" else rule.layout


def _figures(name: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall("[0-9]+", name)))


def gigabytes(profile: Profile) -> int:
    return _figures(profile.name)[1]


def resolve(name: str, profiles: Sequence[Profile]) -> Profile:
    """AKS's MIG1g is the plain one-slice profile with the least memory."""
    bare = name.lower().removeprefix("mig")
    fitting = [p for p in profiles if p.name == bare or re.fullmatch(rf"{re.escape(bare)}\.[0-9]+gb", p.name)]
    if not fitting:
        why = f"there is no profile {name}; the GPU has {', '.join(sorted(p.name for p in profiles))}"
        raise Failure(Cause.IMPOSSIBLE_MIG, why)
    return min(fitting, key=gigabytes)


def _place(left: Sequence[Profile], taken: frozenset[int]) -> list[Placed] | None:
    if not left:
        return []
    for start, size in left[0].places:
        span = frozenset(range(start, start + size))
        if not span & taken and (rest := _place(left[1:], taken | span)) is not None:
            return [(left[0], (start, size)), *rest]
    return None


def arrange(rule: MigRule, profiles: Sequence[Profile]) -> list[Placed]:
    """A single profile fills the GPU. Each instance gets its place, so that their order cannot matter."""
    wanted = [resolve(name, profiles) for name in names_of(rule)]
    if wanted and not rule.layout:
        wanted *= wanted[0].most
    wanted.sort(key=lambda profile: (len(profile.places), profile.name))
    compute = max(_figures(profile.name)[0] for profile in profiles)
    enough = sum(_figures(profile.name)[0] for profile in wanted) <= compute
    few = enough and all(wanted.count(profile) <= profile.most for profile in wanted)
    if few and (placed := _place(wanted, frozenset())) is not None:
        return placed
    raise Failure(Cause.IMPOSSIBLE_MIG, f"{' + '.join(p.name for p in wanted)} do not fit on one GPU")
