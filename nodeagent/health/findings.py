"""What a check reports."""

from dataclasses import dataclass, field
from typing import Any, Literal

from nodeagent.model.errors import Cause, printable

CONFIRM_SECONDS = 3

Level = Literal["error", "warning", "info"]


@dataclass
class Finding:
    severity: Level
    cause: Cause
    message: str
    pci: str | None = None
    xid: int | None = None
    evidence: list[str] = field(default_factory=list)
    consequences: list[str] = field(default_factory=list)
    grace_seconds: float = CONFIRM_SECONDS  # How long an error must last before the daemon acts on it.

    def document(self) -> dict[str, Any]:
        """The finding as a JSON object."""
        document: dict[str, Any] = {
            "severity": self.severity,
            "code": self.cause.code,
            "name": self.cause.label,
            "message": printable(self.message),
            "remedy": self.cause.remedy,
            "evidence": list(map(printable, self.evidence)),
            "consequences": list(map(printable, self.consequences)),
        }
        if self.pci is not None:
            document["pci"] = self.pci
        if self.xid is not None:
            document["xid"] = self.xid
        return document
