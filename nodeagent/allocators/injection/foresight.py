"""What the runtime's steps would meet, told with no change and no container. For `preflight` and `doctor`."""

import os
from dataclasses import replace

from nodeagent.allocators.injection import fit, isolation, runtime, strategy
from nodeagent.allocators.injection.strategy import Wishes
from nodeagent.kube import cri, kubelet
from nodeagent.kube.kubelet_startup import Startup
from nodeagent.kube.runtimes import containerd, containerd_edits
from nodeagent.model.errors import Cause, Failure
from nodeagent.nvidia.container import toolkit
from nodeagent.system import programs
from nodeagent.system.units import systemd
from nodeagent.system.units.machines import HOST


def _as_configured(wishes: Wishes, startup: Startup) -> cri.Runtime:
    """The host's containerd as it will be after the agent's edit. Raises what that edit would meet."""
    configuration = containerd.configuration()
    needs = runtime.needs_of(wishes)
    if why := containerd.why_invalid(configuration):
        raise Failure(Cause.CONTAINERD_FAILED, why)
    if not configuration.serves_cri:
        raise Failure(Cause.RUNTIME_MISMATCH, fit.cri_is_disabled(configuration))
    if why := cri.load_error(startup.socket):
        raise Failure(Cause.CONTAINERD_FAILED, f"containerd could not load its CRI plugin: {why}")
    handlers = configuration.runtimes()
    toolkit_programs = (toolkit.RUNTIME, f"/usr/bin/{toolkit.RUNTIME}")
    default_is_toolkits = handlers.program(handlers.default) in toolkit_programs
    awaits_toolkit = not programs.find(toolkit.RUNTIME) and default_is_toolkits
    if not awaits_toolkit:
        fit.refuse_broken_default(handlers, containerd.search_path())
    if needs.lack(handlers):
        runtime.planned_edit(configuration, needs)
        if unapplied := runtime.unapplied_edit(configuration, needs):
            raise unapplied
        if harm := containerd.why_no_restart(has_pods=systemd.unit(startup.unit).active):
            raise Failure(
                Cause.RESTART_OWED,
                f"it needs a restart, which will be left to you: {harm}",
                severity="warning",
            )
        if needs.lacks_default(handlers):
            handlers = replace(handlers, default="nvidia", binaries={"nvidia": toolkit.RUNTIME})
        handlers = replace(handlers, cdi=True)
    return cri.Runtime(startup.socket, HOST, 0, cri.CONTAINERD, containerd.version() or "", handlers, None)


def _agent_sets_default(default: str) -> bool:
    """Whether NVIDIA's runtime is containerd's default by an edit of the agent's, made or yet to come."""
    if not containerd.configuration().runtimes().default_is_nvidia:
        return True
    return bool(containerd_edits.replaced_default(default))


def runtime_outlook(wishes: Wishes) -> str:
    """How pods will get their GPUs. Raises the `Failure`, or the warning, that bring-up would report."""
    if not (startup := kubelet.startup()):
        return "no kubelet is installed yet; its runtime is judged once it is"
    configured = wishes.may_edit and not containerd.why_not_used_by_kubelet(startup)
    if configured:
        found = _as_configured(wishes, startup)
    elif live := cri.ask(startup.socket, startup.machine):
        found = live
        if live.handlers:
            fit.refuse_broken_default(live.handlers, live.search_path, live.machine)
    elif os.geteuid() != 0:
        raise Failure(
            Cause.NOT_ROOT, f"only root may ask the runtime on {startup.socket}", severity="warning"
        )
    else:
        return f"kubelet's runtime is on {startup.socket}, and is judged once it runs"
    chosen = strategy.choose(wishes)
    if wishes.plugin and not strategy.is_overridden(wishes, chosen, startup):
        fit.refuse_misfit(wishes, chosen, startup, found)
    if found.handlers and isolation.settings_expose(found.handlers, found.machine):
        own_default = configured and _agent_sets_default(found.handlers.default)
        raise isolation.exposure(chosen, own_default, found.machine)
    return fit.describe(chosen, found)
