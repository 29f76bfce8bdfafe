"""Takes files out of a container image."""

import os
import posixpath
import shutil
import tarfile
from pathlib import Path

from nodeagent import paths
from nodeagent.errors import Cause, Failure
from nodeagent.host import files, oci

ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


def _find(layer: Path, wanted: str) -> bytes | None:
    directory, name = posixpath.split(wanted)
    with tarfile.open(layer) as archive:
        for member in archive:
            path = posixpath.normpath("/" + member.name.lstrip("/"))
            if path == f"{directory}/.wh.{name}":
                raise tarfile.TarError(f"a later layer deletes {wanted}")
            if path == wanted and (content := archive.extractfile(member)):
                return content.read()
    return None


def extract(reference: str, targets: dict[str, Path], access: oci.Access) -> None:
    """Pulls layers from the top down, until each file is found. No name in the image reaches the disk."""
    repository, tag = oci.split(reference)
    client = oci.Client(repository, access, Cause.DOWNLOAD_FAILED)
    machine = os.uname().machine
    if (layers := client.layers(tag, ARCHITECTURES.get(machine, machine))) is None:
        raise Failure(Cause.DOWNLOAD_FAILED, f"the registry has no {reference}")
    scratch, left = paths.DOWNLOADS / next(iter(targets.values())).name, dict(targets)
    for layer in reversed(layers):
        client.pull(layer, scratch / "layer")
        for wanted in list(left):
            try:
                content = _find(scratch / "layer", wanted)
            except (tarfile.TarError, KeyError, EOFError) as error:
                raise Failure(Cause.DOWNLOAD_FAILED, f"{reference}: {str(error).splitlines()[0]}") from None
            if content:
                files.write(left.pop(wanted), content, 0o755 if "/bin/" in wanted else 0o644)
        if not left:
            shutil.rmtree(scratch)
            return
    raise Failure(Cause.DOWNLOAD_FAILED, f"{reference} has no {', '.join(left)}")
