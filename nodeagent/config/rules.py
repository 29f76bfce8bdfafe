"""What follows from a configuration as a whole."""

from typing import TypeVar

import msgspec

from nodeagent.config.schema import Section

S = TypeVar("S", bound=Section)


def first_set(rules: list[S]) -> S:
    """One rule in which each field comes from the first of `rules` that sets it."""
    fields = {
        k: v for rule in reversed(rules) for k, v in msgspec.structs.asdict(rule).items() if v is not None
    }
    return type(rules[0])(**fields)
