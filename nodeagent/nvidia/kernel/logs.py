"""What a kernel log says, from dmesg, journalctl or syslog text."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from nodeagent.nvidia.kernel.complaints import Complaints, may_concern_nvidia
from nodeagent.nvidia.kernel.xids import OFF_THE_BUS, Tally

_BOOT = re.compile(r"^-- (Boot|Reboot)|\bLinux version [0-9]")
_BOOTS_KEPT = 10


@dataclass
class Boot:
    tally: Tally = field(default_factory=Tally)
    complaints: Complaints = field(default_factory=Complaints)


def read(records: Iterable[tuple[int, str]]) -> list[Boot]:
    """Sort a log's (position, line) pairs into boots. The latest boot is the last."""
    boots = [Boot()]
    boot_has_lines = False
    for position, line in records:
        # The plain tests come first, because the pattern would take a third of a flood's time.
        may_begin_boot = boot_has_lines and (line.startswith("-- ") or "Linux version" in line)
        if may_begin_boot and _BOOT.search(line[:200]):
            boots = [*boots[-_BOOTS_KEPT:], Boot()]
            boot_has_lines = False
        if not ("Xid" in line or may_concern_nvidia(line)):
            continue
        boot = boots[-1]
        boot_has_lines = True
        if event := boot.tally.parse(line):
            boot.tally.add(event, line, position)
            if event.number != OFF_THE_BUS:  # Only that one can come from a load that then fails.
                boot.complaints.loaded = True
        else:
            boot.complaints.read(line)
    return boots
