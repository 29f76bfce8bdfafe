"""What the kernel says when NVIDIA's driver cannot load or start a GPU, and which line is the first cause."""

import re
import tomllib
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.resources import files
from typing import Literal

import msgspec

from nodeagent.model.errors import Cause

Stage = Literal["module", "probe", "summary", "start", "companion", "client"]

_ADDRESS = re.compile(r"\b([0-9a-f]{4,8}):([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])\b", re.I)
_NAMES_GPU = re.compile(r"NVRM: The NVIDIA v?GPU [0-9a-f]")
_START_OF_TEXT = re.compile(r"NVRM|nvidia[ :_-]|Loading of|Lockdown|Module nvidia")
_COMPANION_LOADED = {"Loaded the UVM driver": "nvidia_uvm", "nvidia-modeset: Loading": "nvidia_modeset"}
_MOST_COMPLAINTS = 2000
_LONGEST_LINE = 1000
_LONGEST_QUOTE = 300


class Rule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One kind of line. complaints.toml explains the fields."""

    pattern: str
    stage: Stage
    cause: str
    meaning: str
    role: Literal["cause", "clue", "symptom"] = "cause"
    module: str = "nvidia"
    anonymous: bool = False
    tolerable: bool = False
    ends_load: bool = False
    last_words: str | None = None


@cache
def rules() -> list[tuple[re.Pattern[str], Rule]]:
    """The rules of complaints.toml, each with its compiled pattern."""
    table = tomllib.loads((files(__package__) / "complaints.toml").read_text())
    return [(re.compile(rule.pattern), rule) for rule in msgspec.convert(table["rules"], list[Rule])]


@dataclass(frozen=True)
class Complaint:
    """A line of the kernel's that a rule has matched."""

    rule: Rule
    pci: str | None
    line: str
    attempt: int  # Which try at loading the module last gave it.
    order: int
    evidence: tuple[str, ...] = ()  # The other lines about the same GPU.
    failed_to_start: bool = False  # Whether the module took the GPU, and then could not start it.

    @property
    def cause(self) -> Cause:
        return Cause.named(self.rule.cause)

    @property
    def message(self) -> str:
        text = f"{self.rule.meaning}; the kernel says: {self.line}"
        return f"{self.pci}: {text}" if self.pci else text


def may_concern_nvidia(line: str) -> bool:
    """Whether a line may be about NVIDIA. This cheap test keeps the table's patterns from most of a log."""
    return (
        "NVRM" in line or "nvidia" in line or "is rejected" in line or "Lockdown" in line or "nv-caps" in line
    )


def _address_in(line: str) -> str | None:
    found = _ADDRESS.search(line)
    return f"{int(found[1], 16):04x}:{found[2].lower()}" if found else None


def _quote(line: str) -> str:
    """The line without its time stamp and host name."""
    start = _START_OF_TEXT.search(line)
    return " ".join(line[start.start() if start else 0 :].split())[:_LONGEST_QUOTE]


def _first_of(complaints: list[Complaint]) -> Complaint:
    """The earliest complaint that explains something, with the rest as its evidence."""
    first, *rest = sorted(
        complaints, key=lambda each: (each.rule.anonymous, each.rule.role == "symptom", each.order)
    )
    others = [line for each in rest for line in (*each.evidence, each.line)]
    return replace(
        first,
        evidence=tuple(dict.fromkeys([*first.evidence, *others])),
        failed_to_start=any(each.rule.stage == "start" and each.rule.role != "clue" for each in complaints),
    )


@dataclass
class Complaints:
    """Reads one boot's lines in order, and keeps the complaints that no later line has answered."""

    loaded: bool = False  # Whether the log shows NVIDIA's module in the kernel.
    _open: dict[tuple[Rule, str | None], Complaint] = field(default_factory=dict)  # By rule and GPU.
    _attempt: int = 0
    _count: int = 0
    _named_gpu: str | None = None  # A long message names its GPU in its first line only.
    _unfinished: Complaint | None = None  # One whose message goes on in the next line.
    _unknown_line: str | None = None  # The driver's last line, if no rule knew it.

    def read(self, line: str) -> None:
        line = line[:_LONGEST_LINE]
        if "NVRM: loading" in line:
            self._end_attempt(loaded=True)
            return
        if "Unregistered Nvlink Core" in line or "Unregistered the Nvlink Core" in line:
            self.loaded = False
            return
        for words, module in _COMPANION_LOADED.items():
            if words in line:
                self._open = {key: each for key, each in self._open.items() if each.rule.module != module}
                return
        if _NAMES_GPU.search(line):
            self._named_gpu = _address_in(line)
        if rule := next((rule for pattern, rule in rules() if pattern.search(line)), None):
            self._add(rule, line)
        elif self._unfinished and "NVRM" in line:
            self._continue(self._unfinished, line)
        elif "NVRM" in line:
            self._unknown_line = _quote(line)

    def _add(self, rule: Rule, line: str) -> None:
        pci = None
        if rule.stage in ("probe", "start"):
            pci = _address_in(line)
            if not pci and rule.cause == Cause.IMPOSSIBLE_DRIVER.label:
                pci = self._named_gpu
            if pci and rule.role != "clue":
                self._give_address(rule.stage, pci)
        if rule.stage in ("start", "client"):
            self.loaded = True

        # A failure that no rule explains is best explained by whatever the driver said just before it.
        evidence: tuple[str, ...] = ()
        if self._unknown_line and rule.role == "symptom" and pci:
            evidence = (self._unknown_line,)
        self._unknown_line = None
        self._count += 1
        complaint = Complaint(rule, pci, _quote(line), self._attempt, self._count, evidence)
        self._keep(complaint)
        was_kept = self._open.get((rule, pci)) is complaint
        goes_on = rule.last_words and rule.last_words not in line
        self._unfinished = complaint if was_kept and goes_on else None
        if rule.ends_load:
            self._end_attempt(loaded=False)

    def _continue(self, complaint: Complaint, line: str) -> None:
        text = f"{complaint.line} {_quote(line).removeprefix('NVRM: ')}"
        longer = replace(complaint, line=text)
        self._open[complaint.rule, complaint.pci] = longer
        is_whole = str(complaint.rule.last_words) in text or len(text) > _LONGEST_QUOTE
        self._unfinished = None if is_whole else longer

    def _keep(self, complaint: Complaint) -> None:
        key = (complaint.rule, complaint.pci)
        earlier = self._open.get(key)
        if earlier and earlier.attempt == complaint.attempt:
            return
        if earlier or len(self._open) < _MOST_COMPLAINTS:
            self._open[key] = complaint

    def _give_address(self, stage: Stage, pci: str) -> None:
        """Many lines name no GPU. They belong to the GPU whose failure the kernel reports next."""
        for rule, address in list(self._open):
            if address is None and rule.stage == stage:
                self._keep(replace(self._open.pop((rule, None)), pci=pci))

    def _end_attempt(self, loaded: bool) -> None:
        """The module has probed every GPU, so only what these probes said still counts.

        The module announces itself after its probes, also when some of them have failed.
        """
        self._open = {
            key: each
            for key, each in self._open.items()
            if each.attempt == self._attempt and each.rule.stage in ("probe", "summary")
        }
        self._attempt += 1
        self.loaded = loaded
        self._named_gpu = self._unknown_line = self._unfinished = None

    def first_causes(self) -> list[Complaint]:
        """One complaint for each GPU that failed, then those that name no GPU, the most telling first."""
        complaints = list(self._open.values())
        failed = dict.fromkeys(each.pci for each in complaints if each.pci and each.rule.role != "clue")
        found = [_first_of([each for each in complaints if each.pci == pci]) for pci in failed]

        of_module, of_others = [], []
        for each in complaints:
            if each.pci or each.rule.role == "clue":
                continue
            if each.rule.anonymous and (self.loaded or found):
                continue
            if each.rule.stage == "summary" and any(_sums_up(each, gpu) for gpu in found):
                continue
            if each.rule.stage in ("companion", "client"):
                of_others.append(each)
            else:
                of_module.append(each)
        if self.loaded:  # What the module put up with must not hide what it did not.
            of_others += [each for each in of_module if each.rule.tolerable]
            of_module = [each for each in of_module if not each.rule.tolerable]
        if of_module:
            found.append(_first_of(of_module))
        return found + of_others


def _sums_up(summary: Complaint, of_gpu: Complaint) -> bool:
    """Whether the module's verdict on all probes only repeats what it said about one GPU."""
    if of_gpu.rule.stage != "probe":
        return False
    if summary.rule.ends_load:
        return True
    return (summary.cause is Cause.GPU_CLAIMED) == (of_gpu.cause is Cause.GPU_CLAIMED)
