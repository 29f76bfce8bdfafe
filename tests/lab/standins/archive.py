"""Serves the package repositories, their keys and the runfiles."""

from pathlib import Path
from urllib.parse import unquote

from . import web
from .controls import called, delay, fault

ROOT = Path("/srv/archive")
DAMAGE = {None: bytes, "corrupt": web.corrupt, "truncate": lambda body: body[: len(body) // 2]}


class Archive(web.Handler):
    def do_GET(self) -> None:
        called(f"archive GET {self.path}")
        path = (ROOT / unquote(self.path).lstrip("/")).resolve()
        kind = "key-download" if path.parent.name == "keys" else "index"
        if path.suffix in (".deb", ".rpm", ".run"):
            kind = "download"
            delay("download")
        if kind == "key-download" and fault("key") is not None:
            path = ROOT / "keys/stranger.asc"
        value = fault(kind)
        if value not in DAMAGE:
            self.reply(int(value or 404), b"")
        elif path.is_relative_to(ROOT) and path.is_file():
            self.reply(200, DAMAGE[value](path.read_bytes()))
        else:
            self.reply(404, b"")


if __name__ == "__main__":
    web.serve(Archive)
