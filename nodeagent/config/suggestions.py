"""What somebody who wrote an unknown key may have meant. A wrong guess misleads, so few are made."""

import difflib
import re
from collections.abc import Iterator, Sequence
from functools import cache

from msgspec import inspect as types

from nodeagent.config.schema import Config


def _key_paths(kind: types.Type, prefix: str = "") -> Iterator[str]:
    if isinstance(kind, types.StructType):
        for field in kind.fields:
            yield prefix + field.encode_name
            yield from _key_paths(field.type, f"{prefix}{field.encode_name}.")


@cache
def _all_paths() -> list[str]:
    return list(_key_paths(types.type_info(Config)))


def _plain(key: str) -> str:
    return re.sub(r"[-_\s]", "", key.lower())


def _edits(written: str, known: str) -> int:
    """How many letters must be added, removed or replaced to turn `written` into `known`."""
    changes = difflib.SequenceMatcher(None, written, known).get_opcodes()
    return sum(max(i2 - i1, j2 - j1) for tag, i1, i2, j1, j2 in changes if tag != "equal")


def _is_a_typo(written: str, known: str) -> bool:
    """One wrong letter, or two in a word that begins right and is long or has only its letters swapped."""
    edits = _edits(written, known)
    length = max(len(written), len(known))
    if edits == 0:
        return True
    if edits == 1:
        return length >= 4
    begins_right = written[:1] == known[:1]
    has_same_letters = sorted(written) == sorted(known)
    return edits == 2 and begins_right and (length >= 6 or has_same_letters)


def hint(key: str, prefix: str, siblings: Sequence[str]) -> str | None:
    """Advice for an unknown key, or None if there is no good guess.

    `prefix` is the path of the key's object, with its final dot, and `siblings` are that object's keys.
    """
    if "." in key and prefix + key in _all_paths():
        return "write it as nested objects, one for each part of the name"
    written = _plain(key)
    if similar := [name for name in siblings if _is_a_typo(written, _plain(name))]:
        closest = min(similar, key=lambda name: _edits(written, _plain(name)))
        return f"did you mean {prefix + closest!r}?"
    if written == "enabled":
        return None  # Every other switch is for something else.
    # Only a key that is nested deeper. The same name under another subject has another meaning.
    below = [p for p in _all_paths() if p.startswith(prefix) and _plain(p.rpartition(".")[2]) == written]
    return f"did you mean {below[0]!r}?" if len(below) == 1 else None
