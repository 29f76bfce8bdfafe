"""What the agent may still look at during a pause, in which the operator may reset the GPUs."""

from nodeagent.engine.step import Waiting
from nodeagent.model.status import PAUSED_PREFIX
from nodeagent.nvidia.nvml.gpu_reset import PERSISTENCED
from nodeagent.system.units import systemd

NOT_ASKED = Waiting(
    f"{PAUSED_PREFIX}the GPUs are not asked while {PERSISTENCED} is stopped", poll=5, for_pause=True
)


def may_open_gpus() -> bool:
    """Whether the agent may open the GPUs for a moment during a pause.

    A reset or an unload begins by stopping persistenced, which holds every GPU open.
    """
    unit = systemd.unit(PERSISTENCED)
    return unit.active or not unit.exists
