"""The container runtime behind a CRI socket, as it describes itself."""

import json
import re
from dataclasses import dataclass
from typing import Any

from nodeagent.kube import grpc
from nodeagent.kube.grpc import field
from nodeagent.kube.runtimes.containerd_config import Runtimes
from nodeagent.model.facts import version_key
from nodeagent.system import processes
from nodeagent.system.units.machines import HOST, Machine

CONTAINERD, CRI_O = "containerd", "cri-o"
# The first releases that read the CDI devices in a container's configuration.
FIRST_WITH_CDI = {CONTAINERD: (1, 7, 2), CRI_O: (1, 28)}
_MISSHAPEN = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


@dataclass(frozen=True)
class Runtime:
    socket: str  # As its machine sees it.
    machine: Machine
    pid: int
    name: str
    version: str
    handlers: Runtimes | None  # Only containerd lists them.
    sandbox_image: str | None  # containerd 2 does not tell.

    def __str__(self) -> str:
        where = f" in {self.machine.name}" if self.machine.name else ""
        return f"{self.name} {self.version} ({self.socket}{where})"

    @property
    def knows_cdi(self) -> bool:
        return self.name in FIRST_WITH_CDI and version_key(self.version) >= FIRST_WITH_CDI[self.name]

    @property
    def has_cdi_on(self) -> bool:
        """Whether the runtime injects CDI devices. containerd has a switch for that, and CRI-O has none."""
        return self.knows_cdi and (self.name == CRI_O or bool(self.handlers and self.handlers.cdi))

    @property
    def search_path(self) -> str:
        """The PATH on which the runtime looks for runc."""
        return processes.environment(self.pid).get("PATH", "")

    def call(self, method: str, request: bytes = b"", seconds: float = 5) -> bytes:
        """Call a CRI method, given as SERVICE/NAME. Raises `grpc.CallFailed`."""
        return grpc.call(self.machine.seen(self.socket), f"/runtime.v1.{method}", request, seconds)


def configuration_in(status: bytes) -> dict[str, Any]:
    """The configuration that a verbose answer to Status holds. Empty if there is none to read."""
    try:
        # Field 2 is the map `info`.
        info = {grpc.text(entry, 1): grpc.text(entry, 2) for entry in grpc.fields(status, 2)}
        return dict(json.loads(info["config"]))
    except (grpc.CallFailed, *_MISSHAPEN):
        return {}


def handlers_in(configuration: dict[str, Any]) -> Runtimes | None:
    """The runtime handlers in the configuration that containerd reports. None for any other shape."""
    try:
        section = configuration["containerd"]
        entries = {
            name: (each.get("runtimeType"), each.get("options")) for name, each in section["runtimes"].items()
        }
        cdi = configuration.get("enableCDI", False) is not False
        return Runtimes.of(
            str(section["defaultRuntimeName"]), entries, cdi, configuration.get("cdiSpecDirs") or ()
        )
    except _MISSHAPEN:
        return None


def ask(socket: str, machine: Machine = HOST) -> Runtime | None:
    """Ask the runtime on the socket to describe itself. None where no CRI service answers.

    containerd stays active when its CRI plugin has failed.
    """
    path = machine.seen(socket)
    try:
        about = grpc.call(path, "/runtime.v1.RuntimeService/Version")
        name = grpc.text(about, 2)  # runtime_name
        full_version = grpc.text(about, 3)  # runtime_version
        version = re.split("[-+~]", full_version.removeprefix("v"))[0]
        verbose = field(1, True)
        configuration = configuration_in(grpc.call(path, "/runtime.v1.RuntimeService/Status", verbose))
    except grpc.CallFailed:
        return None
    image = configuration.get("sandboxImage")
    return Runtime(
        socket=socket,
        machine=machine,
        pid=grpc.listener(path) or 0,
        name=name,
        version=version,
        handlers=handlers_in(configuration),
        sandbox_image=image if isinstance(image, str) else None,
    )


def is_silent(socket: str, machine: Machine, seconds: float) -> bool:
    return grpc.is_silent(machine.seen(socket), "/runtime.v1.RuntimeService/Version", seconds)


def load_error(socket: str, machine: Machine = HOST) -> str | None:
    """Why the containerd on the socket could not load its CRI plugin."""
    method = "/containerd.services.introspection.v1.Introspection/Plugins"
    try:
        for plugin in grpc.fields(grpc.call(machine.seen(socket), method), 1):
            # A plugin's fields: 1 is its type, 2 its id, and 7 the error from loading it.
            is_cri = grpc.text(plugin, 2) == "cri" or ".cri." in grpc.text(plugin, 1)
            if not is_cri:
                continue
            error = next(grpc.fields(plugin, 7), None)
            if error is not None:
                return grpc.text(error, 2)  # message
    except grpc.CallFailed:
        pass
    return None
