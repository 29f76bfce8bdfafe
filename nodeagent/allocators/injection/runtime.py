"""Configures the host's containerd, if kubelet uses it and it lacks something that the allocator needs."""

import os
from dataclasses import dataclass
from pathlib import Path

from nodeagent.allocators.injection import fit, strategy
from nodeagent.allocators.injection.strategy import Wishes
from nodeagent.engine.memory import GivenUp
from nodeagent.engine.step import Drifted, Fine, Seen, Verdict, held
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
    default: bool  # NVIDIA's runtime as the default.
    cdi: bool
    handler: bool  # NVIDIA's runtime under any name.
    variable: bool  # That it obeys NVIDIA_VISIBLE_DEVICES. Somebody else's plugin may use volume mounts.

    def lacks_default(self, runtimes: Runtimes) -> bool:
        """A default that somebody chose, such as Kata, is not the agent's to change."""
        return self.default and runtimes.default_is_runc

    def lack(self, runtimes: Runtimes) -> str | None:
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


def planned_edit(configuration: Configuration, needs: Needs) -> tuple[File, str]:
    """The file to change and its new text. Raises `Failure` for an edit that could not work."""
    runtimes = configuration.runtimes()
    installed = programs.find(toolkit.RUNTIME)
    if as_default := needs.lacks_default(runtimes):
        if needs.variable:
            fit.refuse_ignored_variable()
        _refuse_unfit_default(runtimes, installed)
    file, text = configuration.with_nvidia(installed or f"/usr/bin/{toolkit.RUNTIME}", as_default)
    containerd_edits.refuse_if_fixed(file, configuration.files[0].path)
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


def _refuse_unfit_default(runtimes: Runtimes, installed: str | None) -> None:
    """Every container will start through NVIDIA's runtime, so it must work as the present default does."""
    old, search_path = runtimes.default, containerd.search_path()
    program = runtimes.program(runtimes.nvidia) if runtimes.nvidia else installed
    why = toolkit.objection(program, search_path) if program else None
    if not why and runtimes.nvidia:
        ours, theirs = runtimes.options.get(runtimes.nvidia, {}), runtimes.options.get(old, {})
        if differing := sorted(key for key in ours | theirs if ours.get(key) != theirs.get(key)):
            why = (
                f"its runtime {runtimes.nvidia} differs from {old} in {', '.join(differing)}; make them agree"
            )
    runc = toolkit.locate(runtimes.program(old), search_path)
    if not why and runc and toolkit.low_level_runtime(search_path) != runc:
        setting = f"{toolkit.RUNTIME}.runtimes in {toolkit.CONFIG}"
        why = f"NVIDIA's runtime would not run {runc}; put that path first in {setting}"
    if why:
        raise Failure(Cause.RUNTIME_MISMATCH, f"{old} stays containerd's default, because {why}")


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
        return self, needs, texts, os.path.exists(toolkit.CONFIG) and Path(toolkit.CONFIG).stat().st_ctime_ns

    def _unnoted_default(self, runtimes: Runtimes, needs: Needs) -> str | None:
        """The default that release 0.1.0 replaced, while that edit is still in use."""
        in_use = needs.default or strategy.plugin_uses_variable(kubelet.startup())
        if in_use and runtimes.default_is_nvidia and not state.load().replaced_default:
            return containerd_edits.replaced_default(runtimes.default)
        return None

    def _serves_meanwhile(self) -> bool:
        """Whether pods get their GPUs as before from the containerd that runs. The steps below try that."""
        plugin, runtime = self.wishes.plugin, cri.ask(containerd.socket())
        if not (plugin and state.load().allocator == plugin.unit and runtime and runtime.handlers):
            return False
        live, by_cdi = runtime.handlers, strategy.in_force(self.wishes).is_cdi
        if (by_cdi or self.wishes.needs_cdi) and not live.cdi:
            return False
        return by_cdi or live.default_is_nvidia

    def _owed(self, failure: Failure) -> Failure:
        """A restart that is left to the operator is no outage on a node that still serves."""
        severity: Severity = "pending" if self._serves_meanwhile() else "error"
        return Failure(failure.cause, failure.message, severity=severity)

    def check(self, host: Host) -> Verdict:
        with containerd_change.turn:
            startup = kubelet.startup()
            if why := containerd.why_not_kubelets(startup):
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
        written, socket, active = configuration.runtimes(), containerd.socket(), systemd.unit(UNIT).active
        runtime = cri.ask(socket) if active else None
        if (
            active
            and not runtime
            and not containerd_edits.is_open()
            and containerd.started_after(configuration)
        ):
            return fit.silence(socket)
        if lack := needs.lack(written):
            if failure := host.memory(GivenUp).failures.get(self._attempt(configuration, needs)):
                return held(failure, poll=10)
            if unapplied := unapplied_edit(configuration, needs):
                planned_edit(
                    configuration, needs
                )  # If this would fail too, its reason is the more useful one.
                return held(self._owed(unapplied), poll=10)
            return Drifted(lack)
        if self._unnoted_default(written, needs) or containerd_edits.stray_file():
            return Drifted("bringing the records of an earlier release up to date")
        if state.is_unfinished(UNIT):
            return Drifted("a restart of containerd was interrupted")
        live = runtime.handlers if runtime else None
        if live and needs.lack(live):
            if containerd.started_after(configuration) and not containerd_edits.is_open():
                why = f"containerd does not follow {configuration.files[0].path}: {needs.lack(live)}"
                raise Failure(self.cause, why)
            if unapplied := unapplied_edit(configuration, needs):
                return held(self._owed(unapplied), poll=10)
            if refusal := containerd_change.restart_refusal():
                return held(self._owed(refusal), poll=10)
            return Drifted("containerd runs with an older configuration")
        if containerd_edits.is_open() and active:
            if runtime and (why := canary.obstacle(runtime) or ""):
                why = f"the change of containerd has not been tried with a container: {why}"
                return held(Failure(Cause.CANARY_NOT_RUN, why, severity="warning"), poll=10)
            return Drifted("containerd has yet to prove its new configuration")
        if active and not runtime:
            return fit.silence(socket)
        runtimes = live or written
        return Fine(
            f"the default runtime is {runtimes.default}, and CDI is {'on' if runtimes.cdi else 'off'}",
            seen=Seen(containerd_version=containerd.version() or ""),
        )

    def apply(self, host: Host) -> None:
        with containerd_change.turn:
            containerd_edits.remove_stray_file()
            containerd_change.refuse_broken_files()
            configuration, needs = containerd.configuration(), needs_of(self.wishes)
            written = configuration.runtimes()
            if replaced := self._unnoted_default(written, needs):
                state.update(replaced_default=replaced)
            try:
                if needs.lack(written):
                    file, text = planned_edit(configuration, needs)
                    if needs.lacks_default(written):
                        state.update(replaced_default=written.default)
                    containerd_change.edit(file, text)
                containerd_change.put_in_force(containerd.socket(), lambda live: not needs.lack(live))
            except containerd_change.Futile as failure:
                host.memory(GivenUp).failures[self._attempt(containerd.configuration(), needs)] = failure
                raise
            except Failure as failure:
                if failure.cause is not Cause.RESTART_OWED:
                    raise
                raise self._owed(failure) from None
