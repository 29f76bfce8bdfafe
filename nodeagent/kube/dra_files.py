"""The files that a DRA plugin reads and writes for each claim. It answers and publishes without them."""

import json
import os
from pathlib import Path

from nodeagent.kube.kubelet import Kubelet
from nodeagent.model.errors import Cause, Failure
from nodeagent.system import files

CDI_ROOT = "/var/run/cdi"


def checkpoint(running: Kubelet, driver: str) -> Path:
    """The file in which the DRA plugin records the claims that it has prepared."""
    _, plugin_socket = running.dra_sockets(driver)
    return plugin_socket.with_name("checkpoint.json")


def _is_unwritable(directory: Path) -> bool:
    if not directory.is_dir():
        return False  # The plugin makes it.
    room = os.statvfs(directory)
    is_full = room.f_blocks > 0 and room.f_bfree == 0
    return is_full or bool(room.f_flag & os.ST_RDONLY)


def obstacle(running: Kubelet, driver: str, cause: Cause) -> Failure | None:
    """Why every claim would fail, where a restart of the plugin would not help."""
    path = checkpoint(running, driver)
    for name, directory in ((CDI_ROOT, running.machine.seen(CDI_ROOT)), (path.parent, path.parent)):
        if _is_unwritable(directory):
            return Failure(cause, f"the plugin cannot write to {name}, which is full or read-only")
    if (text := files.read(path)) is None:
        return None
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return Failure(Cause.DRA_CHECKPOINT_CORRUPT, f"{path} is not JSON, so no claim can be prepared")
    return None
