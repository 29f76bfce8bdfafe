"""What the files under a root say about a unit, for where systemd cannot be asked."""

import os
from pathlib import Path

from nodeagent.system import files

_DIRECTORIES = ("etc/systemd/system", "usr/lib/systemd/system", "lib/systemd/system")  # The first wins.


def can_start(root: Path, unit: str) -> bool:
    """Whether the unit has a file and is not masked."""
    for directory in _DIRECTORIES:
        entry = files.inside(root, directory) / unit
        if os.path.islink(entry) and os.readlink(entry) == os.devnull:
            return False
        if os.path.exists(files.inside(root, f"{directory}/{unit}")):
            return True
    return False


def starts_at_boot(root: Path, unit: str) -> bool:
    """Whether multi-user.target wants the unit, by a link in /etc or one that the image has in /usr."""
    links = [files.inside(root, f"{directory}/multi-user.target.wants") / unit for directory in _DIRECTORIES]
    return can_start(root, unit) and any(map(os.path.islink, links))
