"""What the size and the PCI bus say together about the GPUs."""

from dataclasses import dataclass

from nodeagent.config.schema import SizeRule
from nodeagent.nvidia.gpu_table import Gpu

UNANNOUNCED = 0xFFFF  # The device id that is assumed for a promised GPU whose model is not known.


@dataclass(frozen=True, kw_only=True)
class Hardware:
    sku: str | None
    family: SizeRule | None
    kinds: tuple[Gpu, ...]  # Empty where the machine has no NVIDIA GPU and should have none.
    expected: int | None
    promised_by: str
    count: int | None
    usable: int  # On the bus now, and not reserved for another driver.
    ignored: frozenset[str] = frozenset()  # The addresses of the cards that are left alone.
    warnings: tuple[str, ...] = ()

    @property
    def model(self) -> str | None:
        names = dict.fromkeys(kind.name for kind in self.kinds if kind.name != f"10de:{UNANNOUNCED:04x}")
        return " + ".join(names) or None
