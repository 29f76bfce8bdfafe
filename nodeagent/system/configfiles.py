"""Finds and reads the configuration's files."""

import os
from dataclasses import dataclass
from pathlib import Path

import msgspec

from nodeagent.config import jsonc, layers
from nodeagent.config.schema import Config
from nodeagent.model import paths
from nodeagent.system import files
from nodeagent.system.stored import store


@dataclass(frozen=True)
class Loaded:
    config: Config
    text: str | None  # Of the main file.
    hidden: list[str]  # The installed files that this user may not read.
    cse_text: str | None
    texts: tuple[tuple[str, str], ...]  # Each file's name and text, in the order in which they merge.


class _LastGood(msgspec.Struct, frozen=True, kw_only=True):
    """The files are kept as they were written, so that a later release reads them as it reads any."""

    version: int = 1
    files: tuple[tuple[str, str], ...]  # With a default, a damaged record would read as no settings.


def _read(path: Path) -> str:
    with open(path, "rb") as file:
        return jsonc.text_of(file.read(jsonc.MAX_BYTES + 1), str(path))


def _names_in(directory: Path) -> list[str]:
    """A listing that fails must not pass for a directory with no settings."""
    try:
        return os.listdir(directory)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []
    except OSError as error:
        jsonc.refuse(str(directory), error.strerror or str(error))


def load(main: Path | None = None, root: Path | None = files.ROOT, cse_text: str | None = None) -> Loaded:
    """Read and merge the files under `root`, or none of them if that is None.

    `main` stands in for config.json, and `cse_text` for the file that the CSE's variables make.
    """
    directory, parts = paths.CSE_CONFIG.parent, dict[str, Path | None]()
    if root:
        names = _names_in(files.inside(root, str(directory)))
        parts = {
            n: files.inside(root, f"{directory}/{n}") for n in names if n.endswith(".json") and n[0] != "."
        }
    parts |= {paths.CSE_CONFIG.name: None} if cse_text else {}
    ordered = [parts[name] for name in sorted(parts)]
    if (last := main or (root and files.inside(root, str(paths.CONFIG)))) and (main or last.exists()):
        ordered.append(last)
    texts, hidden = [], []
    for path in ordered:
        if not path:
            texts.append(("--from-cse-env", cse_text or ""))
            continue
        try:
            texts.append((str(path), _read(path)))
        except OSError as error:
            if path is main or not isinstance(error, PermissionError):
                jsonc.refuse(str(path), error.strerror or str(error))
            hidden.append(str(path))
    return Loaded(layers.load(texts), texts[-1][1] if main else None, hidden, cse_text, tuple(texts))


def keep_as_last_good(loaded: Loaded) -> None:
    """Only root may read it, because an address in it may have a password."""
    store.save(paths.LAST_GOOD_CONFIG, _LastGood(files=loaded.texts), 0o600)


def last_good() -> Loaded | None:
    """The last configuration that the daemon could plan."""
    record = store.read(paths.LAST_GOOD_CONFIG, _LastGood)
    return Loaded(layers.load(record.files), None, [], None, record.files) if record else None
