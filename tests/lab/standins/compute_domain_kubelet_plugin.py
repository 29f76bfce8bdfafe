"""NVIDIA's DRA plugin for compute domains. It publishes its devices; no controller is here to use them."""

import sys
from argparse import Namespace
from pathlib import Path

from . import dra, flags, nvml
from .controls import fault

DOMAINS = "/apis/resource.nvidia.com/v1beta1/computedomains"
FLAGS = dra.FLAGS | {
    "gpu-clique-label-enabled": False,
    "imex-mode": "driverManaged",
    "imex-isolation": "domain",
    "imex-host-socket-path": "/etc/nvidia-imex/imex_ctrl.sock",
}


class Plugin(dra.Plugin):
    driver = "compute-domain.nvidia.com"

    def __init__(self, options: Namespace) -> None:
        super().__init__(options)
        if "nvidia-caps-imex-channels" not in Path("/proc/devices").read_text():
            sys.exit("Error: error creating driver: error getting device major: no nvidia-caps-imex-channels")
        for gpu in nvml.discover()[1]:
            if gpu.fabric_state not in (0, 3):
                sys.exit(
                    "Error: error creating driver: NVLink fabric not attached "
                    f"(device {gpu.index}/{gpu.uuid}): state={gpu.fabric_state}, refusing to start"
                )

    def may_publish(self) -> bool:
        """Like the real one it keeps asking, whether it is forbidden or the CRD is missing."""
        return "items" in self.cluster.request("GET", DOMAINS)

    def devices(self) -> list[dict]:
        return [
            {"name": f"{kind}-0", "attributes": {"type": {"string": kind}, "id": {"int": 0}}}
            for kind in ("channel", "daemon")
        ]

    def write_spec(self, uid: str, names: list[str]) -> None:
        raise OSError("the lab has no ComputeDomain controller")


if __name__ == "__main__":
    options = flags.parse(FLAGS)
    if fault("compute-domain") is not None:
        sys.exit("Error: error creating driver: the lab injected this failure")
    Plugin(options).run()
