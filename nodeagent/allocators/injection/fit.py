"""Whether kubelet's runtime fits the way in which the allocator hands over GPUs, as far as settings tell."""

import os
from dataclasses import dataclass, replace

from nodeagent.allocators.injection import strategy
from nodeagent.allocators.injection.strategy import KEY, Strategy, Wishes
from nodeagent.engine.step import Fine, Seen, Verdict, Waiting, held
from nodeagent.kube import cri, grpc, kubelet
from nodeagent.kube.kubelet_startup import Startup
from nodeagent.kube.plugins import DEVICE_PLUGIN
from nodeagent.kube.runtimes import containerd
from nodeagent.kube.runtimes.containerd_change import CRI_SECONDS
from nodeagent.kube.runtimes.containerd_config import Configuration, Runtimes
from nodeagent.model import events
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.status import Milestone
from nodeagent.nvidia.container import podfiles, toolkit
from nodeagent.nvidia.host import Host, HostStep
from nodeagent.system import processes
from nodeagent.system.units.machines import HOST, Machine

RUNTIME_UNITS = (containerd.UNIT, "crio.service", "snap.microk8s.daemon-containerd.service", *kubelet.UNITS)
_SECOND_LOOK_SECONDS = 4


def silence(socket: str, machine: Machine = HOST) -> Waiting:
    """The verdict on a runtime that has just failed to answer."""
    pid = grpc.listener(machine.seen(socket)) or 0
    # PID 1 listens on behalf of a runtime that is still starting.
    if pid != 1 and cri.is_silent(socket, machine, _SECOND_LOOK_SECONDS):
        return held(Failure(Cause.RUNTIME_HUNG, f"{processes.describe(pid)} does not answer on {socket}"))
    if why := cri.load_error(socket, machine):
        return held(
            Failure(Cause.CONTAINERD_FAILED, f"containerd could not load its CRI plugin: {why}"), poll=10
        )
    then = Failure(Cause.CONTAINERD_FAILED, f"kubelet's runtime does not answer on {socket}")
    return Waiting(f"waiting for the runtime on {socket}", patience=CRI_SECONDS, then=then, poll=0.2)


def cri_is_disabled(configuration: Configuration) -> str:
    """The message for a containerd whose configuration disables the CRI plugin."""
    return (
        f"kubelet uses containerd, whose CRI plugin is in disabled_plugins of {configuration.files[0].path}"
    )


def refuse_ignored_variable(machine: Machine = HOST) -> None:
    """Raise `Failure` if NVIDIA's runtime is set to ignore the variable that names a pod's GPUs."""
    if not toolkit.trusts_the_variable(machine):
        why = f"{toolkit.CONFIG} sets {toolkit.ACCEPT_VARIABLE} to false, so pods would get no driver"
        raise Failure(Cause.RUNTIME_MISMATCH, f"{why}; set {KEY} to cdi-cri")


def refuse_broken_default(handlers: Runtimes, search_path: str, machine: Machine = HOST) -> None:
    """Raise `Failure` if the default runtime cannot work. Every pod starts through it, GPU or not."""
    name = handlers.default
    program = handlers.program(name)
    why = None
    if handlers.shares_the_kernel(name) and os.path.isabs(program) and not machine.seen(program).exists():
        why = f"{program} does not exist; correct BinaryName of that runtime"
    elif handlers.default_is_nvidia:
        why = toolkit.why_unusable(program, search_path, machine)
    if why:
        raise Failure(Cause.RUNTIME_MISMATCH, f"no pod can start through the default runtime, {name}: {why}")


def _where_to_change(wishes: Wishes, startup: Startup) -> str:
    if startup.machine.name or containerd.why_not_used_by_kubelet(startup):
        return f"in {startup.distribution.runtime_settings}"
    if wishes.may_edit:
        return "in containerd's configuration"
    return "in containerd's configuration, or toolkit.enabled to true"


def _refuse_unfit_for_cdi(wishes: Wishes, startup: Startup, runtime: cri.Runtime, where: str) -> None:
    if wishes.plugin is DEVICE_PLUGIN and (why := startup.why_no_cdi()):
        raise Failure(Cause.RUNTIME_MISMATCH, f"{why}; set {KEY} to auto")
    if not runtime.has_cdi_on:
        why = f"the allocator needs CDI, which kubelet's {runtime} lacks"
        remedy = (
            f"set enable_cdi to true {where}" if runtime.knows_cdi else "it is too old or of another kind"
        )
        raise Failure(Cause.RUNTIME_MISMATCH, f"{why}; {remedy}")
    handlers = runtime.handlers
    directories = set(map(os.path.normpath, handlers.cdi_directories)) if handlers else set()
    if directories and directories.isdisjoint({"/var/run/cdi", "/run/cdi"}):
        why = f"kubelet's {runtime} does not read /var/run/cdi; add that to cdi_spec_dirs {where}"
        raise Failure(Cause.RUNTIME_MISMATCH, why)


def _refuse_unfit_for_variable(wishes: Wishes, startup: Startup, runtime: cri.Runtime, where: str) -> None:
    handlers = runtime.handlers
    if handlers and not handlers.default_is_nvidia:
        why = f"kubelet's {runtime} defaults to {handlers.default}, which ignores the plugin's variable"
        remedies = []
        if runtime.has_cdi_on and not startup.why_no_cdi():
            remedies.append(f"set {KEY} to cdi-cri")
        elif runtime.knows_cdi and not startup.why_no_cdi():
            remedies.append(f"set enable_cdi to true {where}")
        remedies.append(f"set default_runtime_name to NVIDIA's runtime {where}")
        raise Failure(Cause.RUNTIME_MISMATCH, f"{why}; {', or '.join(remedies)}")
    if runtime.name not in cri.FIRST_WITH_CDI and wishes.may_edit:
        why = f"the agent cannot read the settings of kubelet's {runtime}"
        raise Failure(
            Cause.RUNTIME_MISMATCH,
            f"{why}; make NVIDIA's runtime its default, and set toolkit.enabled to false",
        )
    refuse_ignored_variable(runtime.machine)


def refuse_misfit(wishes: Wishes, chosen: Strategy, startup: Startup, runtime: cri.Runtime) -> None:
    """Raises `Failure` where kubelet would list the GPUs, and pods would start without them."""
    where = _where_to_change(wishes, startup)
    if chosen.is_cdi:
        _refuse_unfit_for_cdi(wishes, startup, runtime, where)
    else:
        _refuse_unfit_for_variable(wishes, startup, runtime, where)


def describe(chosen: Strategy, runtime: cri.Runtime) -> str:
    how = "CDI" if chosen.is_cdi else "NVIDIA's runtime"
    return f"pods get their GPUs through {how}, on {runtime}"


@dataclass(frozen=True, kw_only=True)
class InjectionFits(HostStep):
    id: str = "injection"
    summary: str = "GPU injection"
    milestone: Milestone = "ready"
    wishes: Wishes
    cause = Cause.RUNTIME_MISMATCH
    watches = (*RUNTIME_UNITS, *podfiles.RUNTIME_FILES, events.RUNTIME_ANSWERS, events.POD_FILES)

    def check(self, host: Host) -> Verdict:
        if not (running := kubelet.find()):
            return Waiting("waiting for kubelet")
        if not (runtime := running.runtime()):
            return silence(running.startup.socket, running.machine)
        if runtime.handlers:
            refuse_broken_default(runtime.handlers, runtime.search_path, runtime.machine)
        chosen = strategy.in_force(self.wishes)
        if not strategy.is_overridden(self.wishes, chosen, running.startup):
            refuse_misfit(self.wishes, chosen, running.startup, runtime)
        seen = Seen(containerd_version=runtime.version if runtime.name == cri.CONTAINERD else None)
        if self.wishes.runtime_class and runtime.handlers and not runtime.handlers.nvidia:
            where = _where_to_change(self.wishes, running.startup)
            why = f"toolkit.runtimeClass is true, but {runtime} has no runtime of NVIDIA's; add one {where}"
            return replace(held(Failure(self.cause, why, severity="warning"), poll=60), seen=seen)
        return Fine(describe(chosen, runtime), seen=seen)
