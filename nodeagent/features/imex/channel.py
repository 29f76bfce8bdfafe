"""The IMEX channel: the device node through which a pod shares GPU memory with other nodes."""

import os
from dataclasses import dataclass

from nodeagent.allocators.pod_devices import PodDevice
from nodeagent.engine.step import Drifted, Fine, Verdict
from nodeagent.kube.grants import Grant
from nodeagent.model.errors import Cause
from nodeagent.model.events import HARDWARE
from nodeagent.nvidia.host import Host, HostStep
from nodeagent.system import device_nodes, programs
from nodeagent.system.device_nodes import major_of, make_node

IMEX_CHANNELS = "nvidia-caps-imex-channels"

IMEX_CHANNEL = f"/dev/{IMEX_CHANNELS}/channel0"


def _is_granted(grant: Grant) -> bool:
    by_cdi = any("/imex-channel=" in name for name in grant.cdi_devices)
    return by_cdi or "NVIDIA_IMEX_CHANNELS" in grant.variables


POD_DEVICE = PodDevice(
    title="IMEX channel", node=IMEX_CHANNEL, variable="IMEX_CHANNEL_IDS=0", is_granted=_is_granted
)


def make_imex_channel() -> None:
    programs.run("nvidia-modprobe", "-i", "0:1")
    if not os.path.exists(IMEX_CHANNEL) and (major := major_of(IMEX_CHANNELS)):
        make_node(IMEX_CHANNEL, major, 0)


@dataclass(frozen=True, kw_only=True)
class ChannelMade(HostStep):
    """Makes the channel's device node, with no wait for the IMEX daemon.

    This comes before the device plugin, which looks for the channel only as it starts.
    """

    id: str = "imex-channel"
    summary: str = "IMEX channel"
    cause = Cause.IMEX_FAILED
    watches = (HARDWARE, IMEX_CHANNEL)

    def check(self, host: Host) -> Verdict:
        if not device_nodes.major_of(IMEX_CHANNELS):
            return Fine("this driver has none to make")
        if not os.path.exists(IMEX_CHANNEL):
            return Drifted(f"{IMEX_CHANNEL} is missing")
        return Fine("channel 0 exists")

    def apply(self, host: Host) -> None:
        make_imex_channel()
        device_nodes.make_links()

    def for_image(self) -> HostStep:
        return self
