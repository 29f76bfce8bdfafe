"""NVIDIA's kubelet plugins, as their packages install them."""

from dataclasses import dataclass
from pathlib import Path

from nodeagent.model import paths
from nodeagent.model.errors import Cause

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
    def taken(self) -> dict[str, Path]:
        """Its files in the image, and where the agent keeps them."""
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
COMPUTE_DOMAINS = Plugin(
    "compute-domain plugin",
    "dra-driver-nvidia-compute-domain",
    "compute-domain-kubelet-plugin",
    Cause.COMPUTE_DOMAINS_FAILED,
    "compute-domain.nvidia.com",
    ("compute-domain-daemon-config.tmpl.cfg",),
)
ALLOCATORS = (DEVICE_PLUGIN, DRA_DRIVER)
PLUGINS = (*ALLOCATORS, COMPUTE_DOMAINS)
