"""Configures the host's containerd, if kubelet uses it and it lacks something that the allocator needs."""

import os
from dataclasses import dataclass

from nodeagent.allocators.injection import fit, strategy
from nodeagent.allocators.injection.strategy import Wishes
from nodeagent.engine.memory import GivenUp
from nodeagent.engine.step import Drifted, Fine, Seen, Verdict, Waiting, held
from nodeagent.kube import canary, cri, kubelet
from nodeagent.kube.runtimes import containerd, containerd_change, containerd_edits
from nodeagent.kube.runtimes.containerd import UNIT
from nodeagent.kube.runtimes.containerd_config import Configuration, File, Runtimes
from nodeagent.model import events
from nodeagent.model.errors import Cause, Failure, Severity
from nodeagent.nvidia.container import toolkit
from nodeagent.nvidia.host import Host, HostStep
from nodeagent.system import programs
from nodeagent.system.stored import state
from nodeagent.system.units import systemd


@dataclass(frozen=True)
class Needs:
    """What the allocator needs of containerd."""

    default: bool  # NVIDIA's runtime as the default.
    cdi: bool
    handler: bool  # NVIDIA's runtime under any name.
    variable: bool  # That it obeys NVIDIA_VISIBLE_DEVICES. Somebody else's plugin may use volume mounts.

    def lacks_default(self, runtimes: Runtimes) -> bool:
        """Whether NVIDIA's runtime must replace runc as the default.

        A default that somebody chose, such as Kata, is not the agent's to change.
        """
        return self.default and runtimes.default_is_runc

    def lack(self, runtimes: Runtimes) -> str | None:
        """The first need that `runtimes` does not meet, in words, or None if it meets all."""
        if self.lacks_default(runtimes):
            return "NVIDIA's runtime is not the default"
        if self.cdi and not runtimes.cdi:
            return "CDI is off"
        if self.handler and not runtimes.nvidia:
            return "there is no runtime for the RuntimeClass nvidia"
        return None


def needs_of(wishes: Wishes) -> Needs:
    by_cdi = strategy.choose(wishes).is_cdi
    return Needs(
        default=not by_cdi,
        cdi=by_cdi or wishes.needs_cdi,
        handler=wishes.runtime_class,
        variable=not by_cdi and wishes.plugin is not None,
    )


def _why_unfit_as_default(runtimes: Runtimes, installed: str | None) -> str | None:
    """Why NVIDIA's runtime would not work as the present default does. Every container starts through it."""
    old = runtimes.default
    search_path = containerd.search_path()
    program = runtimes.program(runtimes.nvidia) if runtimes.nvidia else installed
    if program and (why := toolkit.why_unusable(program, search_path)):
        return why
    if runtimes.nvidia:
        ours = runtimes.options.get(runtimes.nvidia, {})
        theirs = runtimes.options.get(old, {})
        if differing := sorted(key for key in ours | theirs if ours.get(key) != theirs.get(key)):
            keys = ", ".join(differing)
            return f"its runtime {runtimes.nvidia} differs from {old} in {keys}; make them agree"
    runc = toolkit.locate(runtimes.program(old), search_path)
    if runc and toolkit.low_level_runtime(search_path) != runc:
        setting = f"{toolkit.RUNTIME}.runtimes in {toolkit.CONFIG}"
        return f"NVIDIA's runtime would not run {runc}; put that path first in {setting}"
    return None


def planned_edit(configuration: Configuration, needs: Needs) -> tuple[File, str]:
    """The file to change and its new text. Raises `Failure` for an edit that could not work."""
    runtimes = configuration.runtimes()
    installed = programs.find(toolkit.RUNTIME)
    if as_default := needs.lacks_default(runtimes):
        if needs.variable:
            fit.refuse_ignored_variable()
        if why := _why_unfit_as_default(runtimes, installed):
            raise Failure(
                Cause.RUNTIME_MISMATCH, f"{runtimes.default} stays containerd's default, because {why}"
            )
    file, text = configuration.with_nvidia(installed or f"/usr/bin/{toolkit.RUNTIME}", as_default)
    containerd_edits.require_editable(file, configuration.files[0].path)
    return file, text


def unapplied_edit(configuration: Configuration, needs: Needs) -> Failure | None:
    """The refusal of a restart that is needed, and would bring a change of somebody else's with it."""
    runtime = cri.ask(containerd.socket())
    lack = needs.lack(runtime.handlers) if runtime and runtime.handlers else None
    if not (lack and containerd_change.has_unapplied_edit(configuration)):
        return None
    why = f"{lack}, and {configuration.files[0].path} or an import has changed since containerd started"
    return Failure(
        Cause.RESTART_OWED, f"{why}; the agent goes on once containerd has restarted with that change"
    )


@dataclass(frozen=True, kw_only=True)
class ContainerdRuntime(HostStep):
    id: str = "containerd"
    summary: str = "containerd runtime"
    wishes: Wishes
    cause = Cause.CONTAINERD_FAILED
    watches = (UNIT, *kubelet.UNITS, f"{kubelet.DEVICE_PLUGINS}/kubelet.sock", events.RUNTIME_ANSWERS)
    backoff = 30  # Each try restarts containerd twice.

    def _attempt(self, configuration: Configuration, needs: Needs) -> object:
        """What must change before an edit that was undone is worth another try."""
        texts = tuple(file.text for file in configuration.files)
        toolkit_changed_at = os.stat(toolkit.CONFIG).st_ctime_ns if os.path.exists(toolkit.CONFIG) else None
        return self, needs, texts, toolkit_changed_at

    def _unnoted_default(self, runtimes: Runtimes, needs: Needs) -> str | None:
        """The default that release 0.1.0 replaced, while that edit is still in use."""
        in_use = needs.default or strategy.plugin_uses_variable(kubelet.startup())
        if in_use and runtimes.default_is_nvidia and not state.load().replaced_default:
            return containerd_edits.replaced_default(runtimes.default)
        return None

    def _serves_meanwhile(self) -> bool:
        """Whether pods get their GPUs as before from the containerd that runs. The steps below try that."""
        plugin = self.wishes.plugin
        runtime = cri.ask(containerd.socket())
        has_served = plugin is not None and state.load().allocator == plugin.unit
        if not (has_served and runtime and runtime.handlers):
            return False
        live = runtime.handlers
        by_cdi = strategy.in_force(self.wishes).is_cdi
        if (by_cdi or self.wishes.needs_cdi) and not live.cdi:
            return False
        return by_cdi or live.default_is_nvidia

    def _with_severity(self, failure: Failure) -> Failure:
        """Grade a restart that is left to the operator, which is no outage on a node that still serves."""
        severity: Severity = "pending" if self._serves_meanwhile() else "error"
        return Failure(failure.cause, failure.message, severity=severity)

    def check(self, host: Host) -> Verdict:
        with containerd_change.turn:
            startup = kubelet.startup()
            if why := containerd.why_not_used_by_kubelet(startup):
                return Fine(f"{why}, so nothing is configured")
            try:
                configuration = containerd.configuration()
            except Failure as failure:
                runtime = cri.ask(startup.socket) if startup else None
                if not (runtime and runtime.handlers) or needs_of(self.wishes).lack(runtime.handlers):
                    raise
                why = f"containerd runs, but may not start again: {failure.message}"
                return held(Failure(failure.cause, why, severity="warning"), poll=10)
            if not configuration.serves_cri:
                return Fine("containerd's CRI plugin is disabled, so there is nothing to configure")
            return self._judge(host, configuration, needs_of(self.wishes))

    def _judge(self, host: Host, configuration: Configuration, needs: Needs) -> Verdict:
        written = configuration.runtimes()
        socket = containerd.socket()
        active = systemd.unit(UNIT).active
        runtime = cri.ask(socket) if active else None
        is_silent = active and not runtime
        if is_silent and not containerd_edits.is_open() and containerd.started_after(configuration):
            return fit.silence(socket)
        if lack := needs.lack(written):
            return self._obstacle_to_edit(host, configuration, needs) or Drifted(lack)
        if self._unnoted_default(written, needs) or containerd_edits.stray_file():
            return Drifted("bringing the records of an earlier release up to date")
        if state.is_unfinished(UNIT):
            return Drifted("a restart of containerd was interrupted")
        live = runtime.handlers if runtime else None
        if live and (lack := needs.lack(live)):
            return self._judge_restart(configuration, needs, lack)
        if containerd_edits.is_open() and active:
            if runtime and (why := canary.obstacle(runtime)):
                why = f"the change of containerd has not been tried with a container: {why}"
                return held(Failure(Cause.CANARY_NOT_RUN, why, severity="warning"), poll=10)
            return Drifted("containerd has yet to prove its new configuration")
        if is_silent:
            return fit.silence(socket)
        runtimes = live or written
        return Fine(
            f"the default runtime is {runtimes.default}, and CDI is {'on' if runtimes.cdi else 'off'}",
            seen=Seen(containerd_version=containerd.version() or ""),
        )

    def _obstacle_to_edit(self, host: Host, configuration: Configuration, needs: Needs) -> Waiting | None:
        if failure := host.memory(GivenUp).failures.get(self._attempt(configuration, needs)):
            return held(failure, poll=10)
        if unapplied := unapplied_edit(configuration, needs):
            # If the edit would fail too, its reason is the more useful one, and this raises it.
            planned_edit(configuration, needs)
            return held(self._with_severity(unapplied), poll=10)
        return None

    def _judge_restart(self, configuration: Configuration, needs: Needs, lack: str) -> Verdict:
        """The verdict on a containerd that runs without something that its files have."""
        if containerd.started_after(configuration) and not containerd_edits.is_open():
            raise Failure(self.cause, f"containerd does not follow {configuration.files[0].path}: {lack}")
        if unapplied := unapplied_edit(configuration, needs):
            return held(self._with_severity(unapplied), poll=10)
        if refusal := containerd_change.restart_refusal():
            return held(self._with_severity(refusal), poll=10)
        return Drifted("containerd runs with an older configuration")

    def apply(self, host: Host) -> None:
        with containerd_change.turn:
            containerd_edits.remove_stray_file()
            containerd_change.refuse_broken_files()
            configuration = containerd.configuration()
            needs = needs_of(self.wishes)
            written = configuration.runtimes()
            if replaced := self._unnoted_default(written, needs):
                state.update(replaced_default=replaced)
            try:
                if needs.lack(written):
                    file, text = planned_edit(configuration, needs)
                    if needs.lacks_default(written):
                        state.update(replaced_default=written.default)
                    containerd_change.edit(file, text)
                containerd_change.make_effective(containerd.socket(), lambda live: not needs.lack(live))
            except containerd_change.Futile as failure:
                host.memory(GivenUp).failures[self._attempt(containerd.configuration(), needs)] = failure
                raise
            except Failure as failure:
                if failure.cause is not Cause.RESTART_OWED:
                    raise
                raise self._with_severity(failure) from None
