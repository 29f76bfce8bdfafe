"""Asks IMDS for the VM size, where the plan depends on it."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from nodeagent.azure import imds, sizes
from nodeagent.config.schema import Config
from nodeagent.engine.retry import retried
from nodeagent.engine.step import Drifted, Fine, Verdict
from nodeagent.model import paths
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.facts import Facts, switched_on
from nodeagent.nvidia import gpu_table
from nodeagent.nvidia.host import Host, HostStep
from nodeagent.system import files, identity, pci_bus
from nodeagent.system.stored import state, store

_ATTEMPT_SECONDS = 10
# Where the work can go on without an answer, or somebody waits at a terminal.
_BRIEF_ATTEMPT_SECONDS = 2
_BRIEF_RETRY_SECONDS = 3


def tags(root: Path = files.ROOT) -> dict[str, str]:
    """The VM's tags from IMDS's last answer, which only root may read."""
    try:
        return msgspec.json.decode(store.content(paths.TAGS, root) or b"{}", type=dict[str, str])
    except (msgspec.DecodeError, UnicodeError):
        return {}


@dataclass(frozen=True, kw_only=True)
class SizeKnown(HostStep):
    """Asks IMDS for the VM's size once in each boot, because a VM can be resized."""

    id: str = "vm-size"
    summary: str = "VM size"
    endpoint: str
    optional: bool
    role = "size"
    cause = Cause.IMDS_FAILED

    def check(self, host: Host) -> Verdict:
        size = state.load().size
        if size and size.boot_id == identity.boot_id():
            return Fine(f"IMDS says {size.name}")
        return Drifted("asking IMDS for the VM size")

    def apply(self, host: Host) -> None:
        seconds = _BRIEF_ATTEMPT_SECONDS if self.optional else _ATTEMPT_SECONDS
        try:
            instance = imds.ask(self.endpoint, seconds=seconds)
        except Failure as failure:
            if self.optional:
                failure.severity = "warning"
            raise
        files.write(paths.TAGS, json.dumps(instance.tags), 0o600)
        machine = identity.machine(gpus=pci_bus.gpus())
        state.update(size=state.Size(instance.size, identity.boot_id(), machine, switched_on(instance.tags)))


def asks_imds(config: Config, facts: Facts) -> bool:
    """Whether the VM's size is to come from IMDS."""
    if config.sku:
        return False
    if config.imds.enabled == "auto":
        return facts.azure
    return config.imds.enabled is True


def settled_without_imds(config: Config, facts: Facts) -> bool:
    """Whether an answer from IMDS could not change the choice of driver."""
    if config.imds.enabled is True:
        return False
    if facts.size and not facts.size_is_current:
        return True
    if config.aks.enabled:
        return False  # AKS's tags decide whether there is a driver, and a plugin.
    if not facts.gpus:
        return False
    if config.driver.flavor != "auto":
        return True
    for gpu in facts.gpus:
        may_be_vgpu = sizes.sold_as_vgpu(config, gpu.device)
        if may_be_vgpu and not gpu_table.gpu(config, gpu.device, gpu.subsystem).virtual:
            return False
    return True


def needs_size(config: Config, facts: Facts) -> bool:
    """Whether nothing can be decided until IMDS answers. Until then the work is `size_steps` alone."""
    return asks_imds(config, facts) and not facts.size_is_current and not settled_without_imds(config, facts)


def with_size(config: Config, facts: Facts) -> Facts:
    """The facts with the VM's size and tags. Asks IMDS briefly, and stores nothing."""
    if facts.size_is_current or not asks_imds(config, facts):
        return facts
    instance = retried(
        lambda: imds.ask(config.imds.endpoint, seconds=_BRIEF_ATTEMPT_SECONDS), _BRIEF_RETRY_SECONDS
    )
    return replace(
        facts,
        size=instance.size,
        size_is_current=True,
        tags=instance.tags,
        switched_on=switched_on(instance.tags),
    )


def size_steps(config: Config, facts: Facts) -> tuple[HostStep, ...]:
    if not asks_imds(config, facts):
        return ()
    optional = settled_without_imds(config, facts)
    seconds = _BRIEF_RETRY_SECONDS if optional else config.timeouts.imds_seconds
    return (SizeKnown(endpoint=config.imds.endpoint, optional=optional, retry_seconds=seconds),)
