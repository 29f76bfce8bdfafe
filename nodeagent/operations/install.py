"""Makes sure that systemd has the agent's units and journal catalog, however the agent was installed."""

import os
import sys
from importlib.resources import files as resources
from pathlib import Path

from nodeagent.kube.distributions import standard
from nodeagent.model import paths
from nodeagent.model.errors import Cause
from nodeagent.system import files, programs
from nodeagent.system.units import systemd

_PROGRAM = "/usr/bin/nodeagent"
_PACKAGED_PREFIX = "/usr/lib/nodeagent"
_SYSEXT_RELEASE = "/usr/lib/extension-release.d/extension-release.nodeagent"
_CATALOG = Path("/usr/local/lib/systemd/catalog/nodeagent.catalog")
_CATALOG_DATABASE = Path("/var/lib/systemd/catalog/database")
_MARK = "# Written by `nodeagent start`, which replaces it. Put changes in a drop-in.\n"


def _shipped(name: str) -> str:
    return (resources("nodeagent") / "units" / name).read_text(encoding="utf-8")


def _unit(name: str) -> bool:
    """Writes the unit to /etc, unless a deb or rpm has it in /usr. Returns whether anything changed."""
    path = paths.UNITS / name
    text = _MARK + _shipped(name)
    if systemd.is_masked(name):
        return False
    if sys.prefix != _PACKAGED_PREFIX:
        text = text.replace(f"Executable={_PROGRAM}", f"Executable={sys.executable.replace('%', '%%')}")
        command = systemd.command_line(sys.executable, "-I", "-m", "nodeagent")
        return files.write(path, text.replace(f"{_PROGRAM} ", f"{command} "))
    if os.path.exists(_SYSEXT_RELEASE):
        # systemd plans the boot before the merge, so it would never start a unit that is inside the image.
        return files.write(path, text)
    if not (files.read(path) or "").startswith(_MARK):
        return False
    # An earlier installation's copy would hide the package's.
    systemd.set_enabled(name, False)
    path.unlink()
    return True


def _gate_lacks_links() -> bool:
    """An earlier release enabled the gate for fewer of the units that run kubelet."""
    return not all(os.path.islink(paths.UNITS / f"{unit}.wants" / paths.GATE) for unit in standard.UNITS)


def units(gate: bool) -> bool:
    """Installs the units, and enables the service and, if asked, the gate.

    Returns whether the service's own unit changed.
    """
    changed = {name: _unit(name) for name in (paths.SERVICE, paths.GATE)}
    wanted = {paths.SERVICE: True, paths.GATE: gate}
    if systemd.is_masked(paths.GATE):
        del wanted[paths.GATE]
    if os.path.exists(_SYSEXT_RELEASE):
        wanted["systemd-sysext.service"] = True
    toggled = [systemd.set_enabled(name, enabled) for name, enabled in wanted.items()]
    if wanted.get(paths.GATE) and _gate_lacks_links():
        toggled += [systemd.set_enabled(paths.GATE, False), systemd.set_enabled(paths.GATE, True)]
    if any(changed.values()) or any(toggled):
        systemd.reload()
    return changed[paths.SERVICE]


def catalog() -> None:
    """Brings the journal's catalog of the agent's errors up to date.

    From a Python environment this is skipped where /usr is read-only: `explain` has the same text.
    """
    if sys.prefix == _PACKAGED_PREFIX:
        known = _CATALOG_DATABASE.read_bytes() if _CATALOG_DATABASE.exists() else b""
        stale = not all(bytes.fromhex(cause.message_id) in known for cause in Cause)
    else:
        stale = os.access("/usr/local/lib", os.W_OK) and files.write(_CATALOG, _shipped(_CATALOG.name))
    if stale:
        programs.run("journalctl", "--update-catalog")
