"""What the daemon remembers of the GPUs' health between two looks."""

import threading

from nodeagent.config.schema import Health
from nodeagent.engine.memory import Memory
from nodeagent.health.ruling import Ruling, SecondLook
from nodeagent.health.snapshot import Snapshot
from nodeagent.nvidia.host import Host


class HealthMemory(Memory):
    def __init__(self) -> None:
        self.ruling = Ruling()  # The latest, which the health step makes.
        self.second_look = SecondLook()
        self.was_paused = False  # At the last look.
        self.ledger_lock = threading.Lock()


def take_snapshot(host: Host, settings: Health, cleared_at: int = -1) -> Snapshot:
    """The daemon's snapshot. It has NVML's last answer, because a new question could hang."""
    xids = host.kernel_log.seen()
    survey, surveyed_at = host.nvml.last_with_time()
    return Snapshot(
        settings=settings,
        xids=xids,
        cleared_at=cleared_at,
        survey=survey,
        surveyed_at=surveyed_at,
        on_bus=tuple(gpu.address for gpu in host.nvml.wanted()) if survey and survey.lost else (),
        ignored=host.nvml.ignored,
        has_worked=True,
    )
