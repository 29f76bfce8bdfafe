"""Whether pods get their GPUs through CDI, or through a variable that NVIDIA's runtime reads."""

from dataclasses import dataclass
from typing import Literal, get_args

from nodeagent.kube import cri, kubelet
from nodeagent.kube.kubelet_startup import Startup
from nodeagent.kube.plugins import DEVICE_PLUGIN, DRA_DRIVER, Plugin
from nodeagent.kube.runtimes import containerd, containerd_edits
from nodeagent.kube.runtimes.containerd_config import Runtimes
from nodeagent.model.errors import Failure
from nodeagent.model.facts import version_key
from nodeagent.system import files, processes
from nodeagent.system.stored import state
from nodeagent.system.units import systemd, unit_commands
from nodeagent.system.units.machines import HOST

KEY = "devicePlugin.deviceListStrategy"
Name = Literal["envvar", "cdi-cri"]


@dataclass(frozen=True, kw_only=True)
class Wishes:
    """What the configuration says about the way from a GPU to a pod."""

    plugin: Plugin | None
    strategy: Literal["auto"] | Name
    may_edit: bool  # Whether the host's containerd is the agent's to configure.
    needs_cdi: bool = False  # Whether a feature does, whatever the allocator does.
    runtime_class: bool = False


@dataclass(frozen=True)
class Strategy:
    name: Name
    reason: str

    @property
    def is_cdi(self) -> bool:
        return self.name == "cdi-cri"


def decide(wishes: Wishes, serves_by_variable: bool, why_no_cdi: str | None) -> Strategy:
    """Pick the strategy from the wishes and from what `choose` has found on the node. Pure."""
    if wishes.plugin is DRA_DRIVER:
        return Strategy("cdi-cri", "DRA uses CDI")
    if wishes.strategy != "auto":
        return Strategy(wishes.strategy, f"{KEY} says so")
    if not wishes.plugin:
        return Strategy("envvar", "somebody else's plugin may need it")
    if why_no_cdi:
        return Strategy("envvar", why_no_cdi)
    if serves_by_variable:
        # Pods may rely on the variable, and a change would restart the plugin and containerd.
        return Strategy("envvar", "this node was set up with it")
    return Strategy("cdi-cri", "kubelet and its runtime allow it")


def _written(startup: Startup | None) -> Name | None:
    """The strategy in the drop-in of the agent's device plugin."""
    machine = startup.machine if startup else HOST
    drop_in = files.read(systemd.drop_in(machine.unit(DEVICE_PLUGIN.unit))) or ""
    names: tuple[Name, ...] = get_args(Name)
    return next((name for name in names if f"DEVICE_LIST_STRATEGY={name}" in drop_in), None)


def plugin_uses_variable(startup: Startup | None) -> bool:
    """Whether the agent's device plugin is the allocator in force, and was started with `envvar`."""
    return _written(startup) == "envvar" and state.load().allocator != DRA_DRIVER.unit


def is_overridden(wishes: Wishes, chosen: Strategy, startup: Startup) -> bool:
    """Whether a site's flag gives the device plugin another strategy. Then only a container can tell."""
    if wishes.plugin is not DEVICE_PLUGIN:
        return False
    words = unit_commands.of(startup.machine.unit(DEVICE_PLUGIN.unit)).words
    return processes.flag_in(words, "--device-list-strategy") not in (None, chosen.name)


def edits_containerd(wishes: Wishes, startup: Startup | None) -> bool:
    """Whether kubelet's runtime is the host's containerd, and its files are the agent's to read and edit."""
    if not wishes.may_edit or containerd.why_not_used_by_kubelet(startup):
        return False
    try:
        containerd.configuration()
    except Failure:
        return False  # containerd's step reports that. The running containerd may serve well meanwhile.
    return True


def _runtime_abilities(wishes: Wishes, startup: Startup | None) -> tuple[Runtimes | None, str | None]:
    """The handlers of kubelet's runtime, and why it cannot have CDI. What is not known is no obstacle."""
    if edits_containerd(wishes, startup):
        version = containerd.version() or ""
        too_old = version_key(version) < cri.FIRST_WITH_CDI[cri.CONTAINERD]
        why = f"containerd {version} reads no CDI devices, as 1.7.2 and later do" if too_old else None
        return containerd.configuration().runtimes(), why
    runtime = cri.ask(startup.socket, startup.machine) if startup else None
    if not runtime:
        return None, None
    if runtime.machine.name and runtime.handlers and runtime.handlers.default_is_nvidia:
        # Flex Node leaves most of NVIDIA's CDI hooks out, as unfit for nspawn. The plugin would add them all.
        return runtime.handlers, "Flex Node sets its machine up for it"
    if not runtime.has_cdi_on:
        return runtime.handlers, f"{runtime} does not have CDI on"
    return runtime.handlers, None


def choose(wishes: Wishes) -> Strategy:
    """The strategy that this node should have. `in_force` tells the one that it can have now."""
    if wishes.plugin is not DEVICE_PLUGIN or wishes.strategy != "auto":
        return decide(wishes, serves_by_variable=False, why_no_cdi=None)
    startup = kubelet.startup()
    handlers, why_no_cdi = _runtime_abilities(wishes, startup)
    serves_by_variable = plugin_uses_variable(startup)
    if handlers and handlers.default_is_nvidia and not state.load().allocator:
        # containerd may be set up for the variable while kubelet has yet to come.
        agent_set_default = bool(containerd_edits.replaced_default(handlers.default))
        serves_by_variable = serves_by_variable or agent_set_default
    if startup and not why_no_cdi:
        why_no_cdi = startup.why_no_cdi()
    return decide(wishes, serves_by_variable, why_no_cdi)


def _containerd_is_ready_for(chosen: Strategy, startup: Startup) -> bool:
    runtime = cri.ask(startup.socket)
    if not (runtime and runtime.handlers):
        return False
    if chosen.is_cdi:
        return runtime.handlers.cdi
    return not runtime.handlers.default_is_runc


def in_force(wishes: Wishes) -> Strategy:
    """The chosen strategy, or the device plugin's old one while containerd has yet to restart."""
    chosen = choose(wishes)
    startup = kubelet.startup()
    has_served = wishes.plugin is DEVICE_PLUGIN and state.load().allocator == DEVICE_PLUGIN.unit
    old = _written(startup) if has_served else None
    if not startup or not old or old == chosen.name:
        return chosen
    if not edits_containerd(wishes, startup) or _containerd_is_ready_for(chosen, startup):
        return chosen
    return Strategy(old, "containerd has yet to restart")
