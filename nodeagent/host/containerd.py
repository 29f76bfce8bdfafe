"""The containerd that is installed, and the one that runs."""

import json
import os
import re
from functools import lru_cache
from pathlib import Path

import msgspec

from nodeagent import paths
from nodeagent.errors import Cause, Failure
from nodeagent.facts import version_key
from nodeagent.host import files, grpc, processes, programs, state, systemd
from nodeagent.host.containerd_config import Configuration, File, Runtimes, binary_of

UNIT = "containerd.service"


class _Edit(msgspec.Struct):
    path: str
    before: str | None
    after: str
    version: int = 1


def version() -> str | None:
    """None where containerd is not installed."""
    program = programs.find("containerd")
    return _version(program, os.stat(program).st_ctime_ns) if program else None


@lru_cache(maxsize=1)
def _version(program: str, _changed: int) -> str:
    result = programs.run(program, "--version")
    if match := re.search(r"\sv?([0-9]+\.[0-9]+\.[0-9]+)", result.output):
        return match[1]
    raise Failure(Cause.CONTAINERD_FAILED, f"{program} does not tell its version: {result.why}")


def configuration() -> Configuration:
    """From the file that the unit names, as the installed release reads it."""
    commands = systemd.get(UNIT, "ExecStart", "a(sasbttttuii)", "Service")
    named = processes.flag_in(commands[0][1], "--config", "-c") if commands else None
    return Configuration(Path(named or "/etc/containerd/config.toml"), version_key(version() or ""))


def started_after(configuration: Configuration) -> bool:
    """Whether the running containerd has read these files, so that a restart could change nothing."""
    started = int(systemd.get(UNIT, "ExecMainStartTimestamp", "t", "Service")) / 1e6
    return all(file.path.exists() and file.path.stat().st_ctime < started for file in configuration.files)


def objection(main: Path) -> str | None:
    """Why containerd would refuse its files."""
    result = programs.run("containerd", *["--config", str(main)] * main.exists(), "config", "dump")
    return None if result.ok else programs.last_lines(result.why, 1)


def live(socket: str) -> Runtimes | None:
    """What the running CRI plugin really uses. containerd stays active when that plugin has failed."""
    verbose = b"\x08\x01"
    try:
        info = grpc.fields(grpc.call(socket, "/runtime.v1.RuntimeService/Status", verbose), 2)
        config = json.loads(next(grpc.text(entry, 2) for entry in info if grpc.text(entry, 1) == "config"))
        section = config["containerd"]
        binaries = {
            name: binary_of(r.get("runtimeType"), r.get("options")) for name, r in section["runtimes"].items()
        }
        return Runtimes(
            str(section["defaultRuntimeName"]), binaries, config.get("enableCDI", False) is not False
        )
    except (
        grpc.CallFailed,
        StopIteration,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        RecursionError,
    ):
        return None


def edit_is_open() -> bool:
    """Whether an edit has yet to prove itself in a running containerd."""
    return paths.CONTAINERD_BACKUP.exists()


def edit(file: File, text: str) -> None:
    existed = file.path.exists()
    _save(paths.CONTAINERD_BACKUP, _Edit(str(file.path), file.text if existed else None, text))
    files.write(file.path, text, file.path.stat().st_mode & 0o777 if existed else 0o644)


def _save(record: Path, edit: _Edit) -> None:
    files.write(record, msgspec.json.encode(edit), 0o600)  # The file may hold registry passwords.


def _standing(record: Path) -> _Edit | None:
    """The recorded edit, unless somebody has changed the file since."""
    edit = state.read(record, _Edit)
    return edit if edit and files.read(edit.path) == edit.after else None


def close_edit() -> None:
    """An edit that has stayed is kept for `reset`, with the file from before the first of them."""
    if edit := _standing(paths.CONTAINERD_BACKUP):
        first = state.read(paths.CONTAINERD_ORIGINAL, _Edit)
        # The second case is this same edit, closed by an agent that was then killed.
        before = first.before if first and first.after in (edit.before, edit.after) else edit.before
        _save(paths.CONTAINERD_ORIGINAL, _Edit(edit.path, before, edit.after))
    paths.CONTAINERD_BACKUP.unlink(missing_ok=True)


def undo_edit(record: Path = paths.CONTAINERD_BACKUP) -> bool:
    """Puts the old file back. The edit stays open."""
    if not (edit := _standing(record)):
        return False
    if edit.before is None:
        os.unlink(edit.path)
    else:
        files.write(Path(edit.path), edit.before, os.stat(edit.path).st_mode & 0o777)
    return True
