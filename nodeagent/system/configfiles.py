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


def _in_merge_order(main: Path | None, root: Path | None, with_cse_text: bool) -> list[Path | None]:
    """The drop-ins by name, and then the main file. None marks the place of the CSE's text."""
    directory = paths.CSE_CONFIG.parent
    drop_ins: dict[str, Path | None] = {}
    if root:
        for name in _names_in(files.inside(root, str(directory))):
            if name.endswith(".json") and not name.startswith("."):
                drop_ins[name] = files.inside(root, f"{directory}/{name}")
    if with_cse_text:
        drop_ins[paths.CSE_CONFIG.name] = None
    ordered = [drop_ins[name] for name in sorted(drop_ins)]
    if main:
        ordered.append(main)
    elif root:
        installed = files.inside(root, str(paths.CONFIG))
        if installed.exists():
            ordered.append(installed)
    return ordered


def load(main: Path | None = None, root: Path | None = files.ROOT, cse_text: str | None = None) -> Loaded:
    """Read and merge the files under `root`, or none of them if that is None.

    `main` stands in for config.json, and `cse_text` for the file that the CSE's variables make.
    """
    texts = []
    hidden = []
    for path in _in_merge_order(main, root, with_cse_text=bool(cse_text)):
        if not path:
            texts.append(("--from-cse-env", cse_text or ""))
            continue
        try:
            texts.append((str(path), _read(path)))
        except OSError as error:
            if path is main or not isinstance(error, PermissionError):
                jsonc.refuse(str(path), error.strerror or str(error))
            hidden.append(str(path))
    main_text = texts[-1][1] if main else None
    return Loaded(
        config=layers.load(texts), text=main_text, hidden=hidden, cse_text=cse_text, texts=tuple(texts)
    )


def keep_as_last_good(loaded: Loaded) -> None:
    """Save the files for `last_good`. Only root may read them, because an address may have a password."""
    store.save(paths.LAST_GOOD_CONFIG, _LastGood(files=loaded.texts), 0o600)


def last_good() -> Loaded | None:
    """The last configuration that the daemon could plan."""
    record = store.read(paths.LAST_GOOD_CONFIG, _LastGood)
    if not record:
        return None
    return Loaded(config=layers.load(record.files), text=None, hidden=[], cse_text=None, texts=record.files)
