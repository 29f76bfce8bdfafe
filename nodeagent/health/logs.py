"""What a kernel log says, from dmesg, journalctl or syslog text."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from nodeagent.errors import Cause
from nodeagent.health.xids import Tally

_BOOT = re.compile(r"^-- (Boot|Reboot)|\bLinux version [0-9]")
_COMPLAINTS = {
    r"is not supported by open|does not include the required GPU": Cause.IMPOSSIBLE_DRIVER,
    r"requires use of the NVIDIA open kernel|NVRM.* is not supported by the": Cause.IMPOSSIBLE_DRIVER,
    r"Loading of (unsigned module|module with unavailable key) is rejected": Cause.UNSIGNED_MODULE,
    r"NVRM.* is already bound to|NVRM: The NVIDIA probe routine was not called": Cause.GPU_CLAIMED,
    r"NVRM: API mismatch": Cause.DRIVER_MISMATCH,
    r"NVRM.*RmInitAdapter failed": Cause.NVML_FAILED,
    r"NVRM: (None of the NVIDIA devices|No NVIDIA GPU found|Can't find an IRQ)": Cause.DRIVER_LOAD_FAILED,
}
_BOOTS_KEPT = 10


@dataclass
class Boot:
    tally: Tally = field(default_factory=Tally)
    complaints: dict[Cause, str] = field(default_factory=dict)


def read(records: Iterable[tuple[int, str]]) -> list[Boot]:
    """From (position, line) pairs. The latest boot is the last."""
    boots, begun = [Boot()], False
    for position, line in records:
        # The plain tests come first, because the pattern would take a third of a flood's time.
        if begun and (line.startswith("-- ") or "Linux version" in line) and _BOOT.search(line[:200]):
            boots, begun = [*boots[-_BOOTS_KEPT:], Boot()], False
        if not ("NVRM" in line or "Xid" in line or "is rejected" in line):
            continue
        boot, begun = boots[-1], True
        if event := boot.tally.parse(line):
            boot.tally.add(event, line, position)
        elif "NVRM: loading" in line:  # A load that worked answers those that did not.
            boot.complaints.clear()
        elif cause := next(
            (cause for text, cause in _COMPLAINTS.items() if re.search(text, line[:500])), None
        ):
            boot.complaints.setdefault(cause, line[max(line.find("NVRM"), 0) :][:300].strip())
    return boots
