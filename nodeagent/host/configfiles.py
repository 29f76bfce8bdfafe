"""Finds and reads the configuration's files."""

import os
from dataclasses import dataclass
from pathlib import Path

from nodeagent import paths
from nodeagent.config import cse, jsonc, layers
from nodeagent.config.schema import Config
from nodeagent.host import files


@dataclass(frozen=True)
class Loaded:
    config: Config
    text: str | None  # Of the main file.
    hidden: list[str]  # The installed files that this user may not read.
    cse_text: str | None


def _read(path: Path) -> str:
    with open(path, "rb") as file:
        return jsonc.text_of(file.read(jsonc.MAX_BYTES + 1), str(path))


def load(main: Path | None = None, root: Path | None = files.ROOT, from_cse: bool = False) -> Loaded:
    """`main` stands in for config.json, and the CSE's variables for their file. No `root` is no files."""
    cse_text = cse.text_of(os.environ) if from_cse else None
    directory, parts = paths.CSE_CONFIG.parent, dict[str, Path | None]()
    if root:
        names = files.listing(files.inside(root, str(directory))) or []
        parts = {
            n: files.inside(root, f"{directory}/{n}") for n in names if n.endswith(".json") and n[0] != "."
        }
    parts |= {paths.CSE_CONFIG.name: None} if from_cse else {}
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
    return Loaded(layers.load(texts), texts[-1][1] if main else None, hidden, cse_text)
