"""Xids and SXids: their spellings in the kernel log, and what each asks for."""

import re
import tomllib
from functools import lru_cache
from importlib.resources import files
from typing import Literal

from msgspec import Struct

from nodeagent.config.schema import Health, XidAction

Kind = Literal["xid", "sxid"]
Action = XidAction | Literal["lost"]
HARMLESS = ("ignore", "application")
OFF_THE_BUS = 79
# The recovery actions that the driver ends by itself, with no reset.
DRAIN_PEERS = 3
RECOVER_DOMAIN = 5  # Of GPUs that share memory across nodes.
PASSING_RECOVERY = (DRAIN_PEERS, RECOVER_DOMAIN)

_TABLES = tomllib.loads((files(__package__) / "xids.toml").read_text())
_ACTIONS: dict[str, dict[int, Action]] = {
    kind: {number: action for action, numbers in table.items() for number in numbers}
    for kind, table in _TABLES.items()
}
_ADDRESS = r"(?:([0-9a-f]{4,8}):)?([0-9a-f]{2}:[0-9a-f]{2})(?:\.([0-7]))?"
_XID = re.compile(rf"\b(S?Xid) \((?:PCI:)?{_ADDRESS}(?: [^)]{{0,80}})?\): ?([0-9]{{1,6}})\b,?(.*)", re.I)
_GPU = re.compile(rf"NVRM: (?:The NVIDIA )?GPU (?:at )?(?:PCI:)?{_ADDRESS}", re.I)
_MOST_KINDS, _LONGEST_LINE = 2000, 2000


class Event(Struct, frozen=True):
    kind: Kind
    pci: str | None
    number: int
    fatal: bool | None = None  # What the line itself says.


class Sighting(Struct, frozen=True):
    text: str
    count: int
    position: int  # Of the latest.
    at: float


@lru_cache(maxsize=64)
def _address(domain: str | None, device: str, function: str | None) -> str:
    return f"{int(domain or '0', 16):04x}:{device.lower()}.{function or 0}"


def recovery_in(text: str) -> int | None:
    """The new recovery action that the text of an Xid 154 announces."""
    found = re.search(r" to 0x([0-9a-f]{1,8})", text)
    return int(found[1], 16) if found else None


def _says_fatal(kind: Kind, number: int, text: str) -> bool | None:
    if kind == "xid" and number == 154:
        recovery = recovery_in(text)
        return None if recovery is None else recovery not in (0, *PASSING_RECOVERY)
    told = (kind == "sxid" or 144 <= number <= 150) and re.search(r"\b(non-?)?fatal\b", text, re.I)
    return not told[1] if told else None


def action_of(event: Event, settings: Health) -> Action:
    for rule in settings.xids if event.kind == "xid" else settings.sxids:
        if event.number in rule.numbers:
            return rule.action
    by_text: Action = "warn" if event.fatal is None else "reset" if event.fatal else "ignore"
    # An SXid is followed by lines of data that have its number and no severity.
    return _ACTIONS[event.kind].get(
        event.number, "ignore" if event.kind == "sxid" and not event.fatal else by_text
    )


def passes(event: Event, settings: Health) -> bool:
    """Whether a GPU is known to be usable after this event. For an Xid that no table lists, it is not."""
    action = action_of(event, settings)
    return action in HARMLESS or (event.kind == "xid" and event.number in numbers_for(("warn",), settings))


def numbers_for(actions: tuple[str, ...], settings: Health) -> list[int]:
    known = {*_ACTIONS["xid"], *(number for rule in settings.xids for number in rule.numbers)}
    return sorted(number for number in known if action_of(Event("xid", None, number), settings) in actions)


class Tally:
    """Counts events by kind, so that its size does not grow with a flood."""

    def __init__(self) -> None:
        self.seen: dict[Event, Sighting] = {}
        self._last_gpu: str | None = None

    def parse(self, line: str) -> Event | None:
        line = line[:_LONGEST_LINE]
        if found := _XID.search(line):
            kind: Kind = "sxid" if len(found[1]) == 4 else "xid"
            number = int(found[5])
            return Event(
                kind, _address(found[2], found[3], found[4]), number, _says_fatal(kind, number, found[6])
            )
        # The GPU may be named two lines above the words, and there may be no Xid at all.
        if found := _GPU.search(line):
            self._last_gpu = _address(found[1], found[2], found[3])
        return (
            Event("xid", self._last_gpu, OFF_THE_BUS) if re.search("NVRM.*fallen off the bus", line) else None
        )

    def add(self, event: Event, text: str, position: int, now: float = 0) -> Sighting | None:
        if old := self.seen.get(event):
            self.seen[event] = sighting = Sighting(old.text, old.count + 1, position, now)
            return sighting
        grave = event.fatal or _ACTIONS[event.kind].get(event.number) in ("reset", "lost")
        if len(self.seen) >= _MOST_KINDS * (2 if grave else 1):
            return None
        start = max(text.find("NVRM"), text.find("nvidia-nvswitch"), 0)
        self.seen[event] = Sighting(text[start : start + 300].strip(), 1, position, now)
        return self.seen[event]
