"""Installs the agent's own units and journal catalog, pointing at the environment that runs now."""

import os
import sys
from importlib.resources import files as resources
from pathlib import Path

from nodeagent import paths
from nodeagent.host import files, programs, systemd

_CATALOG = Path("/usr/local/lib/systemd/catalog/nodeagent.catalog")


def _shipped(name: str) -> str:
    return (resources("nodeagent") / "units" / name).read_text(encoding="utf-8")


def units(gate: bool) -> bool:
    """Writes and enables them. Returns whether the service's own unit changed."""
    command = systemd.command_line(sys.executable, "-I", "-m", "nodeagent")
    written = {
        name: files.write(paths.UNITS / name, _shipped(name).replace("/usr/bin/nodeagent", command))
        for name in (paths.SERVICE, paths.GATE)
    }
    toggled = [systemd.set_enabled(paths.SERVICE, True), systemd.set_enabled(paths.GATE, gate)]
    if any(written.values()) or any(toggled):
        systemd.reload()
    return written[paths.SERVICE]


def catalog() -> None:
    """Skipped where /usr is read-only: `explain` has the same text."""
    if os.access("/usr/local/lib", os.W_OK) and files.write(_CATALOG, _shipped(_CATALOG.name)):
        programs.run("journalctl", "--update-catalog")
