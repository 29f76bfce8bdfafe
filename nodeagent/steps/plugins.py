"""The two allocators, as their packages install them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Plugin:
    title: str
    package: str
    program: str

    @property
    def unit(self) -> str:
        return f"{self.package}.service"


DEVICE_PLUGIN = Plugin("device plugin", "nvidia-device-plugin", "nvidia-device-plugin")
DRA_DRIVER = Plugin("DRA driver", "dra-driver-nvidia-gpu", "gpu-kubelet-plugin")
PLUGINS = (DEVICE_PLUGIN, DRA_DRIVER)
