"""Finds and reads the configuration's files."""

from dataclasses import dataclass
from pathlib import Path

from nodeagent import paths
from nodeagent.config import jsonc, layers
from nodeagent.config.schema import Config
from nodeagent.host import files


@dataclass(frozen=True)
class Loaded:
    config: Config
    text: str | None  # Of the main file.
    hidden: list[str]  # The installed files that this user may not read.


def _read(path: Path) -> str:
    with open(path, "rb") as file:
        return jsonc.text_of(file.read(jsonc.MAX_BYTES + 1), str(path))


def load(main: Path | None = None, root: Path | None = Path("/")) -> Loaded:
    """`main` stands in for the installed config.json. With no `root`, nothing installed is read."""
    installed: list[Path] = []
    if root:
        directory = f"{paths.CONFIG.parent}/config.d"
        names = files.listing(files.inside(root, directory)) or []
        installed = [
            files.inside(root, f"{directory}/{n}") for n in names if n.endswith(".json") and n[0] != "."
        ]
        if not main and (path := files.inside(root, str(paths.CONFIG))).exists():
            installed.append(path)
    texts, hidden = [], []
    for path in [*installed, main] if main else installed:
        try:
            texts.append((str(path), _read(path)))
        except OSError as error:
            if path is main or not isinstance(error, PermissionError):
                jsonc.refuse(str(path), error.strerror or str(error))
            hidden.append(str(path))
    return Loaded(layers.load(texts), texts[-1][1] if main else None, hidden)
