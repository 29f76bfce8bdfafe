"""What the size and the PCI bus say together about the GPUs."""

from dataclasses import dataclass

from nodeagent.config.schema import Config, SizeRule
from nodeagent.model.facts import Facts
from nodeagent.nvidia import cards, gpu_table
from nodeagent.nvidia.gpu_table import Gpu

_UNANNOUNCED = 0xFFFF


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
        names = dict.fromkeys(kind.name for kind in self.kinds if kind.name != f"10de:{_UNANNOUNCED:04x}")
        return " + ".join(names) or None


def survey(config: Config, facts: Facts) -> Hardware:
    sku = config.sku or facts.size
    family, expected = gpu_table.size(config, sku) if sku else (None, None)
    promised_by = sku or ""
    if config.expected_gpus is not None:
        expected, promised_by = config.expected_gpus, "expectedGpus"
    elif not expected and facts.remembered_gpus and not (facts.azure and sku):
        expected, promised_by = facts.remembered_gpus, "an earlier boot"

    ignored = cards.ignored(config, facts)
    present = [device for device in facts.gpus or () if device.address not in ignored]
    usable = [device for device in present if not device.reserved]
    promised = bool(expected) or (config.expected_gpus is None and bool(family and family.device))
    if present:
        kinds = tuple(dict.fromkeys(gpu_table.gpu(config, d.device, d.subsystem) for d in usable or present))
    elif ignored:
        kinds = ()
    elif promised or (facts.gpus is None and family and expected != 0):
        kinds = (gpu_table.gpu(config, int(family.device, 16) if family and family.device else _UNANNOUNCED),)
    else:
        kinds = ()
    return Hardware(
        sku=sku,
        family=family,
        kinds=kinds,
        expected=expected if expected or not kinds else None,
        promised_by=promised_by,
        count=len(present) or (expected if kinds or facts.gpus is None else 0),
        usable=len(usable),
        ignored=frozenset(ignored),
        warnings=tuple(cards.warnings(config, facts, ignored)),
    )


def asks_imds(config: Config, facts: Facts) -> bool:
    return not config.sku and (facts.azure if config.imds.enabled == "auto" else config.imds.enabled is True)


def settled_without_imds(config: Config, facts: Facts) -> bool:
    """Whether an answer from IMDS could not change the choice of driver."""
    if config.imds.enabled is True:
        return False
    if facts.size and not facts.size_is_current:
        return True
    if config.aks.enabled:
        return False  # Its tags decide whether there is a driver, and a plugin.
    return bool(facts.gpus) and all(
        config.driver.flavor != "auto"
        or not gpu_table.sold_as_vgpu(config, gpu.device)
        or gpu_table.gpu(config, gpu.device, gpu.subsystem).virtual
        for gpu in facts.gpus or ()
    )
