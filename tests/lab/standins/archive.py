"""Serves the apt repositories and their keys."""

from pathlib import Path
from urllib.parse import unquote

from . import web
from .controls import called, delay, fault

ROOT = Path("/srv/archive")


class Archive(web.Handler):
    def do_GET(self) -> None:
        called(f"archive GET {self.path}")
        path = (ROOT / unquote(self.path).lstrip("/")).resolve()
        kind = {".asc": "key-download", ".deb": "download"}.get(path.suffix, "index")
        if kind == "download":
            delay("download")
        if kind == "key-download" and fault("key") is not None:
            path = ROOT / "keys/stranger.asc"
        if (status := fault(kind)) is not None:
            self.reply(int(status or 404), b"")
        elif path.is_relative_to(ROOT) and path.is_file():
            self.reply(200, path.read_bytes())
        else:
            self.reply(404, b"")


if __name__ == "__main__":
    web.serve(Archive)
