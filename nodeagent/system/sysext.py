"""Which system extensions are linked, and which are merged."""

import os
from pathlib import Path

from nodeagent.system import files, programs
from nodeagent.system.units import jobs

_LINKS = Path("/etc/extensions")
JOB = "nodeagent-sysext.service"


def merged() -> set[str]:
    """The merged extensions. A refresh skips one for another OS in silence, so only this list tells."""
    return set((files.read("/usr/.systemd-sysext/extensions") or "").split())


def linked(name: str) -> Path | None:
    """The image to which the extension's link in /etc/extensions leads, if it has a link."""
    links = (_LINKS / f"{name}.raw", _LINKS / name)
    return next((Path(os.readlink(link)) for link in links if link.is_symlink()), None)


def is_foreign(name: str, replacing: bool) -> bool:
    """Whether an extension that was put in place, not linked, cannot be replaced or dropped."""
    # One in /etc/extensions outranks its namesake elsewhere.
    places = [_LINKS] if replacing else [_LINKS, Path("/run/extensions"), Path("/var/lib/extensions")]
    paths = [place / each for place in places for each in (name, f"{name}.raw")]
    return any(path.exists() and not (path.parent == _LINKS and path.is_symlink()) for path in paths)


def link(name: str, image: Path | None) -> None:
    """Link the extension to `image`, or unlink it if that is None. `refresh` puts this into effect."""
    _LINKS.mkdir(exist_ok=True)
    for old in (_LINKS / f"{name}.raw", _LINKS / name):
        if old.is_symlink():
            old.unlink()
    if image:
        (_LINKS / (name if image.is_dir() else f"{name}.raw")).symlink_to(image)


def refresh(seconds: float) -> programs.Result:
    """Merge the linked extensions, then update /etc and the linker's cache.

    Where the agent is an extension too, its files vanish for a moment, so it only waits on the bus.
    """
    # An extension can ask for a reload, and with it start units, before the /dev/char links exist.
    no_reload = ["--no-reload"] if "--no-reload" in programs.run("systemd-sysext", "--help").output else []
    result = jobs.run(JOB, [["systemd-sysext", *no_reload, "refresh"]], seconds)
    # An image cannot supply /etc, so it links its files there this way. A stranger's rule may fail.
    programs.run("systemd-tmpfiles", "--create")
    return programs.run("ldconfig") if result.ok else result
