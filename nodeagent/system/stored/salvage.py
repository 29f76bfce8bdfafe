"""What can be kept of a record's JSON: the good fields of a damaged one, and the keys of a later release."""

import json
import re
from contextlib import suppress
from typing import Any

import msgspec
import msgspec.inspect

Fields = dict[str, Any]
_KEY = re.compile(r'\s*[{,]\s*"(\w+)"\s*:\s*')
_END_OF_VALUE = re.compile(r"\s*[,}]")


def leading_fields(data: bytes) -> Fields:
    """The fields before the place where the JSON breaks."""
    text = data.decode(errors="replace").removeprefix("\ufeff")
    position = 0
    fields: Fields = {}
    with suppress(ValueError, msgspec.DecodeError, RecursionError):
        while key := _KEY.match(text, position):
            _, position = json.JSONDecoder().raw_decode(text, key.end())
            if not _END_OF_VALUE.match(text, position):
                break  # A number that was cut short would read as another number.
            fields[key[1]] = msgspec.json.decode(text[key.end() : position])
    return fields


def fits(fields: Fields, kind: type) -> bool:
    try:
        msgspec.convert(fields, kind)
    except (msgspec.ValidationError, RecursionError):
        return False
    return True


def good_fields(fields: Fields, kind: type) -> Fields | None:
    """`fields` without the values and list items that do not fit `kind`. None if a required one is lost."""
    described = getattr(msgspec.inspect.type_info(kind), "fields", ())
    needed = {each.encode_name: fields.get(each.encode_name) for each in described if each.required}
    if not (needed.keys() <= fields.keys() and fits(needed, kind)):
        return None
    good = {}
    for key, value in fields.items():
        if fits(needed | {key: value}, kind):
            good[key] = value
        elif isinstance(value, list) and fits(needed | {key: []}, kind):
            good[key] = [item for item in value if fits(needed | {key: [item]}, kind)]
    return good if fits(good, kind) else None


def with_unknown_keys(new: Any, stored: Any, understood: Any) -> Any:
    """`new`, plus the keys of `stored` that this release does not know.

    `understood` is what this release made of `stored`, so it lacks exactly those keys.
    """
    if isinstance(new, dict) and isinstance(stored, dict) and isinstance(understood, dict):
        known = {key: with_unknown_keys(new[key], stored.get(key), understood.get(key)) for key in new}
        return known | {key: stored[key] for key in stored if key not in understood and key not in new}
    if isinstance(new, list | tuple) and isinstance(stored, list) and isinstance(understood, list | tuple):
        # An item keeps its keys wherever it moves to. One that has changed is another item.
        return [
            stored[understood.index(item)] if isinstance(item, dict) and item in understood else item
            for item in new
        ]
    return new
