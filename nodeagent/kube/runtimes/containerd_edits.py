"""The agent's edits of containerd's files, each recorded first so that it can be undone.

An edit is open until it has proved itself in a running containerd. Then it is closed, and kept for `reset`.
"""

import os
import re
from pathlib import Path

import msgspec

from nodeagent.kube.runtimes import containerd
from nodeagent.kube.runtimes.containerd_config import File
from nodeagent.model import paths
from nodeagent.model.errors import Cause, Failure
from nodeagent.system import files
from nodeagent.system.stored import state, store
from nodeagent.system.units import systemd

_COPIES = (Path("/etc/containerd/config.toml"), Path("/etc/containerd/config-nodeagent.toml"))
# The last drop-in wins, and the OS has its own for the same variable.
_DROP_IN_FILE = paths.UNITS / f"{containerd.UNIT}.d/zz-nodeagent.conf"
_DROP_IN = """\
# Written by nodeagent, which could not edit {original} and made a copy.
[Service]
Environment={variable}={copy}
"""


class _Edit(msgspec.Struct):
    path: str
    before: str | None  # None where there was no file.
    after: str
    version: int = 1


def _save(record: Path, edit: _Edit) -> None:
    store.save(record, edit, 0o600)  # The file may hold registry passwords.


def _intact_edit(record: Path) -> _Edit | None:
    """The recorded edit, unless somebody has changed the file since."""
    edit = store.read(record, _Edit)
    if not edit:
        return None
    return edit if store.content(edit.path) == edit.after.encode() else None


def is_open() -> bool:
    """Whether an edit has yet to prove itself in a running containerd."""
    return paths.CONTAINERD_BACKUP.exists()


def is_read_only(file: File) -> bool:
    nearest = next(path for path in Path(os.path.realpath(file.path)).parents if path.exists())
    return bool(os.statvfs(file.path if file.path.exists() else nearest).f_flag & os.ST_RDONLY)


def require_editable(file: File, main: Path) -> None:
    """Raise Failure if the file is read-only and no copy can take its place.

    A copy works only for the main file, with no relative imports, where a variable names that file.
    """
    if not is_read_only(file):
        return
    relative_imports = any(not os.path.isabs(each) for each in file.data.get("imports", []))
    if file.path != main or relative_imports or not containerd.configuration_variable():
        why = f"{file.path} is read-only; copy it to /etc, and name the copy in {containerd.UNIT}"
        raise Failure(Cause.CONTAINERD_FAILED, why)


def write(file: File, text: str) -> None:
    """Open an edit that gives the file this text. A read-only file is replaced by a copy."""
    if is_read_only(file):
        _write_copy(file, text)
    else:
        _record_and_write(file.path, text, file.path)


def _write_copy(file: File, text: str) -> None:
    """Write the text to a file in /etc, and point containerd's unit at that file."""
    undo()  # A copy that an interrupted try has left.
    copy = next((path for path in _COPIES if not path.exists()), _COPIES[-1])
    _record_and_write(copy, text, file.path)
    variable = containerd.configuration_variable()
    drop_in = _DROP_IN.format(original=repr(str(file.path)), variable=variable, copy=copy)
    files.write(_DROP_IN_FILE, drop_in)
    systemd.reload()
    if containerd.configuration().files[0].path != copy:
        undo()
        close()
        why = f"{file.path} is read-only, and another file of {containerd.UNIT} sets {variable}"
        raise Failure(Cause.CONTAINERD_FAILED, f"{why}; point that at a copy in /etc")


def _record_and_write(path: Path, text: str, model: Path) -> None:
    close()
    before = path.read_bytes().decode() if path.exists() else None
    _save(paths.CONTAINERD_BACKUP, _Edit(str(path), before, text))
    files.write(path, text, model.stat().st_mode & 0o777 if model.exists() else 0o644)


def close() -> None:
    """Close the open edit. If it is still in the file, record it with the text from before any edit."""
    if edit := _intact_edit(paths.CONTAINERD_BACKUP):
        first = store.read(paths.CONTAINERD_ORIGINAL, _Edit)
        # The second case is this same edit, closed by an agent that was then killed.
        before = first.before if first and first.after in (edit.before, edit.after) else edit.before
        _save(paths.CONTAINERD_ORIGINAL, _Edit(edit.path, before, edit.after))
    store.remove(paths.CONTAINERD_BACKUP, _Edit)


def undo(record: Path = paths.CONTAINERD_BACKUP) -> bool:
    """Put the old file back, unless somebody has changed it since. Returns whether it did.

    The edit stays open.
    """
    if not (edit := _intact_edit(record)):
        return False
    if edit.before is not None:
        files.write(Path(edit.path), edit.before, os.stat(edit.path).st_mode & 0o777)
        return True
    if f"={edit.path}\n" in (files.read(_DROP_IN_FILE) or ""):
        _DROP_IN_FILE.unlink()
        files.remove_if_empty(_DROP_IN_FILE.parent)
        systemd.reload()
    os.unlink(edit.path)
    return True


def stray_file() -> str | None:
    """The file that release 0.1.0 wrote when it took `${CONTAINERD_CONFIG}` for a path, if it is there."""
    edit = _intact_edit(paths.CONTAINERD_ORIGINAL)
    if edit and edit.before is None and edit.path.startswith("$"):
        return edit.path
    return None


def remove_stray_file() -> None:
    if stray_file():
        undo(paths.CONTAINERD_ORIGINAL)
        store.remove(paths.CONTAINERD_ORIGINAL, _Edit)


def _default_in(text: str | None) -> str:
    found = re.findall(r"""^[^#\n]*\bdefault_runtime_name["']? *= *["']([^"'\n]*)""", text or "", re.M)
    return found[-1] if found else "runc"


def replaced_default(current: str) -> str | None:
    """The default runtime from before the agent made `current` the default. None if it did not."""
    if noted := state.load().replaced_default:
        return noted
    # Release 0.1.0 noted only the file's text.
    edit = store.read(paths.CONTAINERD_ORIGINAL, _Edit)
    if not edit or not os.path.isabs(edit.path):
        return None
    before = _default_in(edit.before)
    after = _default_in(edit.after)
    if after == current and before != current:
        return before
    return None
