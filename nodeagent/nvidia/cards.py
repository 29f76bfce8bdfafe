"""Which of the NVIDIA cards on the bus the agent leaves alone, each with its reason."""

from nodeagent.config.schema import Config, SizeRule
from nodeagent.model.facts import Facts, Module, PciDevice, branch_of, pci_address
from nodeagent.nvidia import gpu_table
from nodeagent.nvidia.driver import choice
from nodeagent.nvidia.hardware import UNANNOUNCED, Hardware


def _named(config: Config) -> set[str]:
    return {pci_address(text) for text in config.ignore_gpus}


def ignored(config: Config, facts: Facts) -> dict[str, str]:
    """The reasons by PCI address: the cards in `ignoreGpus`, and old ones that would hold the rest back."""
    named = _named(config)
    present = facts.gpus or ()
    reasons = {card.address: "ignoreGpus names it" for card in present if card.address in named}
    rest = [card for card in present if card.address not in named and not card.reserved]
    return reasons | _too_old(config, facts, rest)


def _too_old(config: Config, facts: Facts, cards: list[PciDevice]) -> dict[str, str]:
    """The older cards that the right driver for the newer ones cannot run.

    A data centre GPU is given up only for a driver that is installed already. Any other old card, such as
    one that is there for a monitor, never chooses the driver. A card that the driver has taken always stays.
    """
    kinds = {card: gpu_table.gpu(config, card.device, card.subsystem) for card in cards}
    last_branch = max((kind.max_branch for kind in kinds.values()), default=0)
    older = [card for card in cards if kinds[card].max_branch < last_branch and card.driver != "nvidia"]
    if not older:
        return {}

    module: Module | None
    installed = None if choice.is_set_by_operator(config) else facts.driver.usable
    newer = tuple(kinds[card] for card in cards if card not in older)
    if installed and not choice.why_unsupported(newer, installed.kind, branch_of(installed.version)):
        module, branch = installed.kind, branch_of(installed.version)
    else:
        older = [card for card in older if not kinds[card].listed]
        module, branch = choice.best_for(config, facts, tuple(kinds[c] for c in cards if c not in older))

    driver = f"the {module} driver {branch}" if module else f"driver {branch}"
    objections = {card.address: choice.why_unsupported((kinds[card],), module, branch) for card in older}
    return {address: f"{why}, and the other GPUs get {driver}" for address, why in objections.items() if why}


def warnings(config: Config, facts: Facts, reasons: dict[str, str]) -> list[str]:
    """What the operator should know about the cards that are left alone."""
    found = []
    for card in facts.gpus or ():
        if card.address not in reasons:
            continue
        if card.driver == "nvidia":
            found.append(
                f"{card.address} is in ignoreGpus, but it is bound to nvidia, so NVIDIA's plugins still "
                "offer it to pods, and nothing watches its health; to hide it, run "
                f"`driverctl set-override {card.address} pci-stub` on a drained node"
            )
        elif card.address not in _named(config):
            found.append(
                f"{card.address} is left out: {reasons[card.address]}; "
                "put its address in ignoreGpus to end this warning"
            )
    if facts.gpus is not None:
        on_bus = {card.address for card in facts.gpus}
        absent = [text for text in config.ignore_gpus if pci_address(text) not in on_bus]
        found += [f"ignoreGpus names {text}, and there is no NVIDIA GPU at that address" for text in absent]
    return found


def survey(config: Config, facts: Facts, family: SizeRule | None, expected: int | None) -> Hardware:
    """Put the bus together with what the VM's size promises: its family, and its number of GPUs."""
    sku = config.sku or facts.size
    promised_by = sku or ""
    if config.expected_gpus is not None:
        expected, promised_by = config.expected_gpus, "expectedGpus"
    else:
        size_is_known = facts.azure and sku
        if not expected and facts.remembered_gpus and not size_is_known:
            expected, promised_by = facts.remembered_gpus, "an earlier boot"

    left_alone = ignored(config, facts)
    present = [device for device in facts.gpus or () if device.address not in left_alone]
    usable = [device for device in present if not device.reserved]
    family_has_device = config.expected_gpus is None and family and family.device
    only_family_is_known = facts.gpus is None and family and expected != 0
    should_have_gpus = expected or family_has_device or only_family_is_known
    if present:
        kinds = tuple(dict.fromkeys(gpu_table.gpu(config, d.device, d.subsystem) for d in usable or present))
    elif should_have_gpus and not left_alone:
        device_id = int(family.device, 16) if family and family.device else UNANNOUNCED
        kinds = (gpu_table.gpu(config, device_id),)
    else:
        kinds = ()

    count: int | None
    if present:
        count = len(present)
    elif kinds or facts.gpus is None:
        count = expected
    else:
        count = 0
    return Hardware(
        sku=sku,
        family=family,
        kinds=kinds,
        expected=expected if expected or not kinds else None,
        promised_by=promised_by,
        count=count,
        usable=len(usable),
        ignored=frozenset(left_alone),
        warnings=tuple(warnings(config, facts, left_alone)),
    )
