"""A pod that requests no GPU must get none. NVIDIA's runtime, as the default, gives it whichever it names."""

from dataclasses import dataclass

from nodeagent.allocators import foreign
from nodeagent.allocators.injection import strategy, trials
from nodeagent.allocators.injection.strategy import KEY, Strategy, Wishes
from nodeagent.engine.memory import CostlyVerdicts, GivenUp
from nodeagent.engine.step import Drifted, Fine, Verdict, Waiting, held
from nodeagent.kube import canary, cri, grants, kubelet
from nodeagent.kube.grants import Grant
from nodeagent.kube.kubelet import Kubelet
from nodeagent.kube.plugins import DEVICE_PLUGIN
from nodeagent.kube.runtimes import containerd, containerd_change, containerd_edits
from nodeagent.kube.runtimes.containerd_config import Runtimes
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.log import log
from nodeagent.model.status import Milestone
from nodeagent.nvidia.container import toolkit
from nodeagent.nvidia.host import Host, HostStep
from nodeagent.system.stored import records, state
from nodeagent.system.units.machines import HOST, Machine

_EXPOSED = f"any pod that sets {grants.VARIABLE}=all, as CUDA images do, gets every GPU"


class _Exposed(Fine):
    """The outcome of a trial in which a container took the GPUs. Like any `Fine`, it needs no repeating."""


def exposure(chosen: Strategy, own_default: bool, machine: Machine) -> Failure:
    """The warning that any pod can take the GPUs, with the remedy for this node."""
    if chosen.is_cdi and own_default:
        why = "until the agent has made runc the default runtime again"
    elif chosen.is_cdi:
        remedy = (
            f"make runc the default runtime, or set {toolkit.ACCEPT_VARIABLE} to false in {toolkit.CONFIG}"
        )
        why = f"because a runtime that the agent did not choose obeys it; {remedy}"
    else:
        also = "" if own_default else ", and make runc the default runtime"
        why = f"because the strategy is envvar ({chosen.reason}); set {KEY} to cdi-cri{also}"
    where = f" (in the machine {machine.name})" if machine.name else ""
    return Failure(Cause.GPUS_EXPOSED, f"{_EXPOSED}, {why}{where}", severity="warning")


def settings_expose(handlers: Runtimes | None, machine: Machine = HOST) -> bool:
    """Whether the runtime's settings let a pod take GPUs just by naming them in the variable."""
    return bool(handlers and handlers.default_is_nvidia and toolkit.trusts_the_variable(machine))


def _grants_cdi_devices(running: Kubelet) -> bool:
    if not (sample := running.sample_grant()):
        return False
    _, grant = sample
    return bool(grant.cdi_devices)


def _postponed(why: str) -> Waiting:
    return held(Failure(Cause.GPUS_EXPOSED, f"{_EXPOSED}, {why}", severity="warning"), poll=5)


@dataclass(frozen=True, kw_only=True)
class GpusIsolated(HostStep):
    """Takes back the default runtime that the agent set for `envvar`, and tries a container with no GPU."""

    id: str = "isolation"
    summary: str = "GPU isolation"
    milestone: Milestone = "ready"
    wishes: Wishes
    cause = Cause.GPUS_EXPOSED
    watches = trials.WATCHES
    interval = 60
    backoff = 30
    repairs = False
    sums_up = False

    def _replaced_default(self, running: Kubelet) -> str | None:
        """The default runtime from before the agent's edit, if that edit is still in the files."""
        if not strategy.edits_containerd(self.wishes, running.startup):
            return None
        written = containerd.configuration().runtimes()
        return containerd_edits.replaced_default(written.default) if written.default_is_nvidia else None

    def _is_behind_its_files(self, running: Kubelet, runtime: cri.Runtime) -> bool:
        """Whether NVIDIA's runtime is the running containerd's default, and no longer that of its files."""
        if not (runtime.handlers and runtime.handlers.default_is_nvidia):
            return False
        ours = strategy.edits_containerd(self.wishes, running.startup)
        return ours and not containerd.configuration().runtimes().default_is_nvidia

    def _why_plugin_needs_default(self, running: Kubelet) -> str | None:
        """The configuration may ask for CDI while the plugin that runs does not use it."""
        if self.wishes.plugin is DEVICE_PLUGIN:
            if not _grants_cdi_devices(running):
                return "the device plugin grants no CDI devices; remove --device-list-strategy from its unit"
        elif foreign.plugin_lacks_cdi(running):
            return "somebody else's device plugin needs NVIDIA's runtime; give it the strategy cdi-cri"
        return None

    def check(self, host: Host) -> Verdict:
        with containerd_change.turn:
            running = kubelet.find()
            if not running or not (runtime := running.runtime()):
                return Waiting("waiting for kubelet and its runtime")
            chosen = strategy.choose(self.wishes)
            replaced = self._replaced_default(running)
            if chosen.is_cdi and (verdict := self._judge_default(host, running, runtime, replaced)):
                return verdict
        if records.pause():
            verdict = host.memory(CostlyVerdicts).last(self) or self._by_settings(runtime)
        else:
            verdict = host.memory(CostlyVerdicts).verdict(
                self, trials.circumstances(running, runtime), lambda: self._try(runtime)
            )
        if isinstance(verdict, _Exposed):
            return held(exposure(chosen, bool(replaced), running.machine), poll=self.interval)
        return verdict

    def _judge_default(
        self, host: Host, running: Kubelet, runtime: cri.Runtime, replaced: str | None
    ) -> Verdict | None:
        """The verdict on taking back the default runtime that the agent set, or None once that is done."""
        noted = state.load().replaced_default
        behind = self._is_behind_its_files(running, runtime)
        if failure := host.memory(GivenUp).failures.get(self):
            return _postponed(f"because NVIDIA's runtime could not be taken back: {failure.message}")
        if replaced and (why := self._why_plugin_needs_default(running)):
            return _postponed(f"because {why}")
        own_default_remains = replaced or (noted and behind)
        if own_default_remains and (pods := running.pods_granted_by_variable()):
            return _postponed(
                f"until the pods that got their GPUs by that variable end: {', '.join(pods[:8])}"
            )
        if replaced and containerd_change.has_unapplied_edit(containerd.configuration()):
            return _postponed(
                "until containerd has restarted with the change that somebody made to its files"
            )
        if replaced:
            return Drifted(f"making {replaced} the default runtime again")
        if behind and (harm := containerd.why_no_restart(has_pods=True)):
            return _postponed(f"until containerd restarts, and {harm}; drain the node, then restart it")
        if behind and not noted:
            return _postponed("until containerd restarts; `systemctl restart containerd` leaves pods running")
        if noted and self.wishes.may_edit:
            return Drifted("putting the earlier default runtime in force")
        return None

    def _by_settings(self, runtime: cri.Runtime) -> Verdict:
        if settings_expose(runtime.handlers, runtime.machine):
            return _Exposed(_EXPOSED)
        return Fine("not tried; the runtime's settings show no way for a pod to take GPUs")

    def _try(self, runtime: cri.Runtime) -> Verdict:
        try:
            sight = canary.look(runtime, Grant(variables={grants.VARIABLE: "all"}))
        except (canary.CannotRun, canary.NoContainer, canary.NotStarted):
            return self._by_settings(runtime)
        if sight.gpus:
            return _Exposed(_EXPOSED)
        message = f"a container with {grants.VARIABLE}=all and no request saw no GPU"
        handlers = runtime.handlers
        if handlers and handlers.nvidia not in (None, handlers.default):
            message += f"; only a RuntimeClass for the handler {handlers.nvidia} would give it any"
        return Fine(message)

    def apply(self, host: Host) -> None:
        with containerd_change.turn:
            running = kubelet.require()
            try:
                if replaced := self._replaced_default(running):
                    containerd_change.edit(*containerd.configuration().with_default(replaced))
                # Without the note, the switch was an earlier release's, and a new package restarts nothing.
                if not state.load().replaced_default or containerd.why_no_restart(has_pods=True):
                    containerd_edits.close()
                elif strategy.edits_containerd(self.wishes, running.startup):
                    containerd_change.make_effective(
                        running.startup.socket, lambda live: not live.default_is_nvidia
                    )
            except Failure as failure:
                if failure.transient:
                    raise
                host.memory(GivenUp).failures[self] = failure  # The GPUs work, so this is only a warning.
            else:
                state.update(replaced_default=None)
                log.info(f"a pod that has already taken GPUs by {grants.VARIABLE} keeps them until it ends")
