"""What is known of the GPUs at one moment. The daemon and `doctor` each take one, and run the same checks."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from nodeagent.config.schema import Health
from nodeagent.health.fitness.history import History
from nodeagent.health.fitness.standard import Standard
from nodeagent.model.fitness import Result
from nodeagent.model.gpus import Survey
from nodeagent.nvidia.kernel.xids import Event, Sighting


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    settings: Health
    xids: Mapping[Event, Sighting] = field(default_factory=dict)  # The Xids of this boot.
    cleared_at: int = -1  # The operator has dealt with the kernel's log up to this position.
    survey: Survey | None = None  # None where NVML has not answered.
    surveyed_at: float = 0.0  # By the daemon's clock. An outage needs two surveys some time apart.
    on_bus: tuple[str, ...] = ()  # The GPUs that NVML should have. Only a survey with a lost GPU needs them.
    ignored: frozenset[str] = frozenset()  # The addresses of the cards that the agent leaves alone.
    has_worked: bool = False  # Whether the GPUs are known to have worked on this load of the driver.
    standard: Standard = field(default_factory=Standard)
    history: History = field(default_factory=History)
    self_test: tuple[Result, ...] = ()  # Its results on this load of the driver.
