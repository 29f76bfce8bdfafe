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
        cause, where = self.cause, {"pci": self.pci, "xid": self.xid}
        return {
            "severity": self.severity,
            "code": cause.code,
            "name": cause.label,
            "message": printable(self.message),
            "remedy": cause.remedy,
            "evidence": list(map(printable, self.evidence)),
            "consequences": list(map(printable, self.consequences)),
        } | {key: value for key, value in where.items() if value is not None}
