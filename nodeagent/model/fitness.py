"""What a fitness check says."""

from typing import Literal

from msgspec import Struct

CheckName = Literal["nvlink", "pcie", "throttle", "infiniband", "memory", "compute"]
# Only an ERROR makes a node unfit.
Outcome = Literal["OK", "WARNING", "ERROR", "SKIPPED"]


class Result(Struct, frozen=True, rename="camel"):
    name: CheckName
    status: Outcome
    pci: str | None  # The GPU's address. None for a result about the whole node or its ports.
    message: str
    is_unconfirmed: bool = False  # A WARNING that becomes an ERROR if it lasts for several polls.

    def describe(self) -> str:
        """The result in one line: its GPU, its check and its evidence."""
        return ": ".join(filter(None, (self.pci, self.name, self.message)))
