"""Device nodes that a feature has the device plugin give to pods with every GPU."""

from collections.abc import Callable
from dataclasses import dataclass

from nodeagent.kube.grants import Grant
from nodeagent.kube.plugins import DEVICE_PLUGIN
from nodeagent.system import files
from nodeagent.system.units import systemd
from nodeagent.system.units.machines import Machine


@dataclass(frozen=True, kw_only=True)
class PodDevice:
    title: str
    node: str
    variable: str  # NAME=VALUE, which makes the device plugin pass the node on.
    # Set for a node that the plugin looks for only as it starts. It tells whether a grant has the node.
    is_granted: Callable[[Grant], bool] | None = None

    @property
    def must_precede_plugin(self) -> bool:
        return self.is_granted is not None

    def is_passed_in(self, machine: Machine) -> bool:
        """Whether the device plugin in that machine is to get the variable.

        An nspawn machine has only the nodes that existed as it started. A plugin that runs there without
        the node is left so until its next start.
        """
        if not (machine.name and self.must_precede_plugin):
            return True
        if not machine.seen(self.node).exists():
            return False
        unit = machine.unit(DEVICE_PLUGIN.unit)
        has_variable = self.variable in (files.read(systemd.drop_in(unit)) or "")
        return has_variable or not systemd.unit(unit).active
