"""Finds the image of a system extension: in a local cache first, and then in a registry."""

import hashlib
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from nodeagent.model import paths
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.facts import version_key
from nodeagent.system import files, identity
from nodeagent.system.units import jobs
from nodeagent.system.web import images, oci
from nodeagent.system.web.images import ARCHITECTURES

_SYSTEMD_NAMES = {"x86_64": "x86-64", "aarch64": "arm64"}
_TITLE, _UNPACK = "org.opencontainers.image.title", "io.deis.oras.content.unpack"


def tags_to_try(tags: list[str], version: str, arch: str) -> list[str]:
    """The architecture's own tag, and then the exact one. Where none is listed, both are guessed."""
    suffix = f"-azlinux3-{_SYSTEMD_NAMES.get(arch, arch)}"
    pattern = re.compile(rf"v{re.escape(version)}[.~-][\w.~-]*{suffix}")
    if specific := [tag for tag in tags if pattern.fullmatch(tag)]:
        return [max(specific, key=version_key)]
    return [version] if version in tags else [f"v{version}-1{suffix}", version]


def _for_architecture(path: str, arch: str) -> bool:
    """Whether no directory or suffix in the path is another architecture's."""
    others = {name for names in (ARCHITECTURES, _SYSTEMD_NAMES) for key, name in names.items() if key != arch}
    return not any(re.search(rf"(^|[/_-]){name}(/|\.raw$)", path) for name in others)


@dataclass(frozen=True, kw_only=True)
class Source:
    repository: str | None  # Each extension is a repository below it. None where there is only the cache.
    version: str  # The OS's VERSION_ID.
    arch: str
    access: oci.Access
    tag: str | None = None  # In place of the OS's version, after `upgrade`.

    @property
    def edition(self) -> str:
        return f"{self.version}+{self.tag}" if self.tag else self.version

    @property
    def _home(self) -> Path:
        return paths.SYSEXTS / f"{self.version}-{self.arch}"

    def _own(self, name: str) -> Path:
        """Kept apart by repository, so that naming another one fetches its images."""
        origin = hashlib.sha256(str(self.repository).encode()).hexdigest()[:12]
        return self._home / (f"tag-{self.tag}" if self.tag else "") / origin / name

    def local(self, name: str) -> Path | None:
        if self.tag:
            tagged = self._own(name).parent.parent
            return next(tagged.glob(f"*/{name}.raw"), None) or next(tagged.glob(f"*/{name}"), None)
        for file in (f"{name}.raw", name):
            for own in [self._own(file)] if self.repository else sorted(self._home.glob(f"*/{file}")):
                if own.exists():
                    return own
        cache = Path(f"/opt/{name}/downloads")
        found = [
            p
            for glob in ("*.raw", "*/*.raw")
            for p in cache.glob(glob)
            if _for_architecture(str(p), self.arch)
        ]
        versioned = re.compile(
            rf"{name}-v{re.escape(self.version)}([.~-].*)?-{_SYSTEMD_NAMES.get(self.arch)}\.raw"
        )
        if named := [path for path in found if versioned.fullmatch(path.name)]:
            return max(named, key=lambda path: version_key(path.name))
        return next(
            (path for path in sorted(found) if path.name == f"{name}.raw" and self._suits(name, path)), None
        )

    def _suits(self, name: str, image: Path) -> bool:
        """A plain file name says nothing, and an old driver would outlive an OS update."""
        inner = f"/usr/lib/extension-release.d/extension-release.{name}"
        copy = paths.STATUS.with_name("extension-release")
        copy.parent.mkdir(exist_ok=True)
        copy.unlink(missing_ok=True)
        # It mounts the image in a namespace of its own, which the agent's unit may not make.
        command = ["systemd-dissect", "--copy-from", str(image), inner, str(copy)]
        jobs.run("nodeagent-dissect.service", [command], 60)
        release = identity.release_fields(files.read(copy) or "")
        architectures = ("_any", _SYSTEMD_NAMES.get(self.arch))
        return (
            release.get("VERSION_ID") == self.version and release.get("ARCHITECTURE", "_any") in architectures
        )

    def fetch(self, name: str) -> Path:
        cause = Cause.SYSEXT_FETCH_FAILED
        client = oci.Client(f"{self.repository}/{name}", self.access, cause)
        tags = tags_to_try(client.tags(), self.tag or self.version, self.arch)
        layers = next(
            filter(None, (client.layers(tag, ARCHITECTURES.get(self.arch, self.arch)) for tag in tags)), None
        )
        if not layers:
            raise Failure(cause, f"{client.repository} has no tag {' or '.join(tags)}")
        # A title only selects the layer. The file is always named by the agent.
        for layer in layers:
            title = layer.annotations.get(_TITLE, "")
            if title.endswith(".raw") and _for_architecture(title, self.arch):
                client.pull(layer, self._own(f"{name}.raw"))
                return self._own(f"{name}.raw")
            if layer.annotations.get(_UNPACK) == "true" and _for_architecture(f"{title}/", self.arch):
                client.pull(layer, self._own(f"{name}.tar"))
                return self._unpack(name)
        raise Failure(cause, f"{client.repository} has no image for {self.arch} under its tag")

    def _unpack(self, name: str) -> Path:
        """oras sends a directory as an archive. It may hold an image, or be an extension itself."""
        archive, scratch = self._own(f"{name}.tar"), self._own(f"{name}.unpacking")
        shutil.rmtree(scratch, ignore_errors=True)
        try:
            with images.opened(archive, Cause.SYSEXT_FETCH_FAILED, name) as content:
                content.extractall(scratch, filter="tar")
            for path in (*sorted(scratch.glob("*/*.raw")), *scratch.glob("*/usr")):
                if path.resolve() == path and _for_architecture(str(path.relative_to(scratch)), self.arch):
                    os.sync()
                    found = path.parent if path.name == "usr" else path
                    return found.replace(self._own(name if path.name == "usr" else f"{name}.raw"))
            raise Failure(Cause.SYSEXT_FETCH_FAILED, f"the archive of {name} holds no extension")
        finally:
            archive.unlink()
            shutil.rmtree(scratch, ignore_errors=True)

    def prune(self) -> None:
        """Drops the images of other OS versions, apart from the newest, which an OS rollback would want."""
        home = self._own("*").parent
        for leftover in (*home.glob("*.tar"), *home.glob("*.unpacking")):  # Of an agent that was killed.
            files.remove(leftover)
        others = [name for name in files.listing(paths.SYSEXTS) or [] if name != self._home.name]
        for name in sorted(others, key=version_key)[:-1]:
            shutil.rmtree(paths.SYSEXTS / name)
