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
    """From (position, line) pairs. The latest boot is the last."""
    boots, begun = [Boot()], False
    for position, line in records:
        # The plain tests come first, because the pattern would take a third of a flood's time.
        if begun and (line.startswith("-- ") or "Linux version" in line) and _BOOT.search(line[:200]):
            boots, begun = [*boots[-_BOOTS_KEPT:], Boot()], False
        if not ("Xid" in line or may_concern_nvidia(line)):
            continue
        boot, begun = boots[-1], True
        if event := boot.tally.parse(line):
            boot.tally.add(event, line, position)
            if event.number != OFF_THE_BUS:  # Only that one can come from a load that then fails.
                boot.complaints.loaded = True
        else:
            boot.complaints.read(line)
    return boots
