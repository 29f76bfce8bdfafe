"""The containerd that is installed, and the one that runs."""

import json
import os
import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from nodeagent import paths
from nodeagent.errors import Cause, Failure
from nodeagent.facts import version_key
from nodeagent.host import files, grpc, processes, programs, systemd
from nodeagent.host.containerd_config import Configuration, File, Runtimes, binary_of

UNIT = "containerd.service"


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
        return Runtimes(section["defaultRuntimeName"], binaries, config.get("enableCDI", False) is not False)
    except (grpc.CallFailed, StopIteration, ValueError, LookupError):
        return None


def edit_is_open() -> bool:
    """Whether an edit has yet to prove itself in a running containerd."""
    return paths.CONTAINERD_BACKUP.exists()


def edit(file: File, text: str) -> None:
    existed = file.path.exists()
    backup = {"version": 1, "path": str(file.path), "before": file.text if existed else None, "after": text}
    files.write(paths.CONTAINERD_BACKUP, json.dumps(backup), 0o600)  # The file may hold registry passwords.
    files.write(file.path, text, file.path.stat().st_mode & 0o777 if existed else 0o644)


def close_edit() -> None:
    """An edit that has stayed is kept for `reset`, with the file from before the first of them."""
    with suppress(ValueError):
        backup = json.loads(files.read(paths.CONTAINERD_BACKUP) or "")
        first = json.loads(files.read(paths.CONTAINERD_ORIGINAL) or "{}")
        if files.read(backup["path"]) == backup["after"]:
            before = first["before"] if first.get("after") == backup["before"] and first else backup["before"]
            files.write(paths.CONTAINERD_ORIGINAL, json.dumps(backup | {"before": before}), 0o600)
    paths.CONTAINERD_BACKUP.unlink(missing_ok=True)


def undo_edit(record: Path = paths.CONTAINERD_BACKUP) -> bool:
    """Puts the old file back, unless somebody has changed it since. The edit stays open."""
    try:
        backup = json.loads(files.read(record) or "")
    except ValueError:
        return False
    path = Path(backup["path"])
    if files.read(path) != backup["after"]:
        return False
    if backup["before"] is None:
        path.unlink()
    else:
        files.write(path, backup["before"], path.stat().st_mode & 0o777)
    return True
