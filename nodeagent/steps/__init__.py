"""Check and apply, one module for each subject."""

from dataclasses import dataclass, field

from nodeagent.engine.step import Step
from nodeagent.host.nvml import Nvml

# The event of a PCI device or a module that came or went. Every other event is the name of a unit.
HARDWARE = "hardware"


@dataclass(frozen=True)
class Host:
    """What the steps of one daemon share. The rest of `nodeagent.host` keeps no state."""

    nvml: Nvml = field(default_factory=Nvml)
    rejected: dict[object, str] = field(default_factory=dict)  # Changes that were tried and taken back.


HostStep = Step[Host]
