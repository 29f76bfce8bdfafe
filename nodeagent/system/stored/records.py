"""The records beside state.json. Each has one writer at a time, and so a file of its own."""

import time
from pathlib import Path

import msgspec

from nodeagent.health.faults import Fault
from nodeagent.model import paths
from nodeagent.model.facts import Upgrade
from nodeagent.system import files
from nodeagent.system.stored import state


class Pause(msgspec.Struct, frozen=True):
    version: int = 1
    until: float | None = None  # On the wall clock, since it outlasts a reboot.


class Ledger(msgspec.Struct, frozen=True, rename="camel"):
    version: int = 1
    machine: str = ""
    faults: tuple[Fault, ...] = ()
    # An operator has dealt with what that boot's kernel log says up to that record.
    cleared_boot: str = ""
    cleared_at: int = -1
    # The GPUs that have been on the PCI bus in that boot.
    bus_boot: str = ""
    bus: tuple[str, ...] = ()

    def cleared_in(self, boot_id: str) -> int:
        return self.cleared_at if self.cleared_boot == boot_id else -1


def save(path: Path, record: Pause | Ledger | Upgrade) -> None:
    state.save(path, record)


def pause() -> Pause | None:
    found = state.read(paths.PAUSE, Pause)
    return found if found and (found.until is None or found.until > time.time()) else None


def ledger(root: Path = files.ROOT) -> Ledger:
    return state.read(paths.FAULTS, Ledger, root) or Ledger()


def upgrade(root: Path = files.ROOT) -> Upgrade | None:
    return state.read(paths.UPGRADE, Upgrade, root)


def is_upgrading() -> bool:
    return bool((found := upgrade()) and found.phase != "done")
