"""NVIDIA's kubelet plugins, as their packages install them."""

from dataclasses import dataclass
from pathlib import Path

from nodeagent.kube import kubelet
from nodeagent.kube.kubelet import Kubelet
from nodeagent.model import paths
from nodeagent.model.errors import Cause
from nodeagent.system.units import systemd

TEMPLATES = paths.PROGRAMS.parent / "templates"
# The device plugin writes this as it starts, if it is to use CDI.
PLUGIN_SPEC = "/var/run/cdi/k8s.device-plugin.nvidia.com-gpu.json"
_UNIT = """\
# Written by nodeagent, which took the program from {origin}
[Unit]
Description=NVIDIA {title} for Kubernetes

[Service]
ExecStart={program}

[Install]
WantedBy=multi-user.target
"""


@dataclass(frozen=True)
class Plugin:
    title: str
    package: str
    program: str
    cause: Cause  # Of its failures.
    driver: str | None = None  # Its name in DRA.
    templates: tuple[str, ...] = ()  # What it reads from /templates of its image.

    @property
    def unit(self) -> str:
        return f"{self.package}.service"

    @property
    def files_from_image(self) -> dict[str, Path]:
        """Where the agent keeps each of the plugin's files, by the file's path in the image."""
        found = {f"/usr/bin/{self.program}": paths.PROGRAMS / self.program}
        return found | {f"/templates/{name}": TEMPLATES / name for name in self.templates}

    def unit_text(self, origin: str) -> str:
        return _UNIT.format(origin=origin, title=self.title, program=paths.PROGRAMS / self.program)


DEVICE_PLUGIN = Plugin(
    "device plugin", "nvidia-device-plugin", "nvidia-device-plugin", Cause.DEVICE_PLUGIN_FAILED
)
DRA_DRIVER = Plugin(
    "DRA driver", "dra-driver-nvidia-gpu", "gpu-kubelet-plugin", Cause.DRA_DRIVER_FAILED, "gpu.nvidia.com"
)
ALLOCATORS = (DEVICE_PLUGIN, DRA_DRIVER)


def is_ours(running: Kubelet, plugin: Plugin) -> bool:
    """Whether the agent, and not the site, runs the plugin's unit. The agent's drop-in is the sign."""
    return systemd.drop_in(running.machine.unit(plugin.unit)).exists()


def is_up(running: Kubelet, plugin: Plugin) -> bool:
    """Whether the plugin's unit has been started and not stopped. A unit that crashed counts."""
    unit = systemd.unit(running.machine.unit(plugin.unit))
    return unit.running or unit.crashed


def serving() -> tuple[Kubelet, Plugin] | None:
    """The agent's own allocator that is up."""
    if running := kubelet.find():
        for plugin in ALLOCATORS:
            if is_ours(running, plugin) and is_up(running, plugin):
                return running, plugin
    return None


def pods_using_gpus(running: Kubelet, plugin: Plugin) -> list[str]:
    return running.pods_with_gpus(devices=not plugin.driver, claims=plugin.driver)
