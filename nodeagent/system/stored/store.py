"""How every record is read and written, so that neither damage nor a later release's keys are lost."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from nodeagent.model import paths
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.log import log
from nodeagent.system import files, locks
from nodeagent.system.stored import salvage

T = TypeVar("T")
_LOCK_SECONDS = 30
_ASIDE = ".damaged"


@dataclass(frozen=True)
class _Stored:
    fields: salvage.Fields | None  # None where nothing can be used.
    damage: bytes | None = None  # The whole file, if any of it had to be left out.


def _parse(path: Path, data: bytes | None, kind: type) -> _Stored:
    if data is None:
        return _Stored(None)
    try:
        fields = msgspec.json.decode(data, type=dict[str, Any])
        is_json = True
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        fields = salvage.leading_fields(data)
        is_json = False
    version = fields.get("version")
    if isinstance(version, int) and version > 1:
        why = f"{path} has format {version}, from a later release; install that release or remove the file"
        raise Failure(Cause.FILE_ACCESS_FAILED, why)
    if is_json and salvage.fits(fields, kind):
        return _Stored(fields)
    _warn_once(f"{path} is damaged; only the fields that can still be read are used")
    return _Stored(salvage.good_fields(fields, kind), damage=data)


@lru_cache(maxsize=32)
def _warn_once(text: str) -> None:
    log.warning(text)


def content(path: Path | str, root: Path = files.ROOT) -> bytes | None:
    """A record's bytes, or None if it is missing. A read that fails is a transient Failure.

    Two readers can overwrite nothing, and so go on without the record: a user who may not read it, and one
    who examines a copy under another root.
    """
    try:
        return files.read_exactly(files.inside(root, str(path)))
    except OSError as error:
        if isinstance(error, PermissionError) and os.geteuid() != 0:
            return None
        why = f"{error.filename} cannot be read: {error.strerror}"
        if root != files.ROOT:
            _warn_once(why)
            return None
        raise Failure(Cause.FILE_ACCESS_FAILED, why, transient=True) from error


def read(path: Path, kind: type[T], root: Path = files.ROOT) -> T | None:
    """Any of the agent's records. A damaged one has its good fields, and defaults for the others.

    None for a record that is missing, or that has lost a field with no default.
    """
    fields = _parse(files.inside(root, str(path)), content(path, root), kind).fields
    return None if fields is None else msgspec.convert(fields, kind)


def _locked(path: Path) -> AbstractContextManager[None]:
    return locks.exclusive(path.with_name(".lock"), _LOCK_SECONDS)


def _before_a_change(path: Path, kind: type) -> salvage.Fields | None:
    """The stored fields. A damaged file is copied aside first: the first one for good, and the latest."""
    stored = _parse(path, files.read_exactly(path), kind)
    if stored.damage is not None:
        aside = path.with_name(path.name + _ASIDE)
        if files.read_exactly(aside) not in (None, stored.damage):
            aside = aside.with_name(f"{aside.name}-again")
        files.write(aside, stored.damage, 0o600)
        log.warning(f"the damaged {path} is kept as {aside.name}")
    return stored.fields


def _write(path: Path, record: object, mode: int) -> None:
    fields = msgspec.to_builtins(record, order="deterministic")
    if stored := _before_a_change(path, type(record)):
        understood = msgspec.to_builtins(msgspec.convert(stored, type(record)))
        fields = salvage.with_unknown_keys(fields, stored, understood)
    files.write(path, msgspec.json.encode(fields) + b"\n", mode)


def save(path: Path, record: object, mode: int = 0o644) -> None:
    """Writes any record, and keeps the keys in its file that this release does not know.

    Raises OSError if the file cannot be read or written, and Failure if it has a later format.
    """
    with _locked(path):
        _write(path, record, mode)


def change(path: Path, empty: T, edit: Callable[[T], T], mode: int = 0o644) -> None:
    """Saves what `edit` makes of the record, with no other writer in between. `edit` may be called twice."""
    before = read(path, type(empty)) or empty
    if edit(before) == before:
        return  # This works on a read-only disk too.
    with _locked(path):
        _write(path, edit(read(path, type(empty)) or empty), mode)


def remove(path: Path, kind: type) -> None:
    """Remove a record. A damaged one is copied aside first."""
    if content(path) is not None:
        with _locked(path):
            _before_a_change(path, kind)
            files.remove(path)


def warnings() -> list[str]:
    """A warning for each damaged record that is kept aside, until the operator removes it."""
    home = paths.STATE.parent
    return [
        f"a damaged record was kept as {home / name}; see what it held, then remove it"
        for name in files.listing(home) or []
        if _ASIDE in name
    ]
