"""The host, or an nspawn machine on it that has a systemd of its own."""

import re
from dataclasses import dataclass
from pathlib import Path

from nodeagent.system import files


@dataclass(frozen=True)
class Machine:
    name: str = ""  # Empty for the host itself.

    @property
    def disk(self) -> Path:
        """Where the host finds the machine's root file system, whether or not the machine runs."""
        return Path("/var/lib/machines", self.name) if self.name else files.ROOT

    @property
    def leader(self) -> int | None:
        """The host's pid of the machine's PID 1, from the record that systemd's own tools read."""
        found = re.search(r"^LEADER=([0-9]+)$", files.read(f"/run/systemd/machines/{self.name}") or "", re.M)
        return int(found[1]) if found else None

    @property
    def view(self) -> Path:
        """The root directory as the machine's processes see it, with its own /dev, /run and bind mounts."""
        return Path(f"/proc/{self.leader or 0}/root") if self.name else files.ROOT

    @property
    def host_unit(self) -> str:
        """The host's unit that runs this machine."""
        return f"systemd-nspawn@{self.name}.service"

    def file(self, path: Path | str) -> Path:
        """Where the host finds a file on the machine's disk."""
        return files.inside(self.disk, str(path)) if self.name else Path(path)

    def seen(self, path: Path | str) -> Path:
        """Where the host finds what the running machine sees at `path`, which may be on one of its mounts."""
        return files.inside(self.view, str(path)) if self.name else Path(path)

    def unit(self, name: str) -> str:
        """The name by which `systemd` knows a unit of this machine."""
        return f"{self.name}/{name}" if self.name else name


HOST = Machine()


def of_unit(name: str) -> tuple[Machine, str]:
    """Split MACHINE/NAME into the machine and the unit's name there. A bare name is the host's."""
    machine, _, unit = name.rpartition("/")
    return Machine(machine), unit
