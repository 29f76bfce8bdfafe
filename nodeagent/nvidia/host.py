"""Check and apply, one module for each subject."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from nodeagent.config.schema import TimeSlicing
from nodeagent.engine.memory import Memory
from nodeagent.engine.step import Step
from nodeagent.health.ruling import Ruling, SecondLook
from nodeagent.kube.kubelet import Kubelet
from nodeagent.model.errors import Failure
from nodeagent.nvidia.kernel.follower import Follower
from nodeagent.nvidia.nvml.probe import Nvml

NVML_INTERVAL = 300  # What NVML knows can change with no event, so its steps look more often than the rest.


@dataclass
class Host:
    """What the steps of one daemon share."""

    nvml: Nvml = field(default_factory=Nvml)
    kernel_log: Follower = field(default_factory=Follower)
    clock: Callable[[], float] = time.monotonic
    ruling: Ruling = field(default_factory=Ruling)  # The latest, which the health step makes.
    second_look: SecondLook = field(default_factory=SecondLook)
    was_paused: bool = False  # At the last look for outages.
    noting: threading.Lock = field(default_factory=threading.Lock)
    rejected: dict[object, str] = field(default_factory=dict)  # Changes that were tried and taken back.
    given_up: dict[object, Failure] = field(default_factory=dict)  # Likewise, but only until `start`.
    # Why a new allocator cannot take over yet, by its unit and the step that has failed.
    switch_obstacles: dict[tuple[str, str], Failure] = field(default_factory=dict)
    # The kubelet that last had devices from each plugin, by the plugin's unit.
    last_served: dict[str, Kubelet] = field(default_factory=dict)
    # What each DRA driver had published: on what occasion, for how long that is trusted, and its devices.
    slices: dict[str, tuple[object, float, set[str]]] = field(default_factory=dict)
    # The compute-domain kubeconfig that last worked: its mtime, and until when that is trusted.
    credential: tuple[int, float] | None = None
    trials: Memory = field(default_factory=Memory)  # What test containers have shown.
    time_slicing: TimeSlicing | None = None  # As it is served, which may lag behind the configuration.

    def start_over(self) -> None:
        self.nvml.start_over()
        self.given_up.clear()
        self.slices.clear()
        self.trials.expire()
        self.credential = None


HostStep = Step[Host]
