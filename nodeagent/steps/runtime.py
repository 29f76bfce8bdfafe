"""containerd's NVIDIA runtime, and whether it fits the way in which the allocator hands over GPUs."""

import time
from dataclasses import dataclass
from typing import Literal

from nodeagent.engine.step import Drifted, Fine, Verdict, Waiting
from nodeagent.errors import Cause, Failure
from nodeagent.host import containerd, kubelet, programs, state, systemd
from nodeagent.host.containerd import UNIT
from nodeagent.host.containerd_config import Runtimes
from nodeagent.log import note
from nodeagent.steps import Host, HostStep

# GPUs named in a variable need NVIDIA's runtime as the default. Those named through CDI need only CDI.
Needs = Literal["default", "cdi"]
_CRI_SECONDS = 60


def _fits(runtimes: Runtimes, needs: Needs) -> bool:
    return runtimes.cdi if needs == "cdi" else runtimes.is_nvidia(runtimes.default)


def _silent_cri(socket: str) -> Waiting:
    then = Failure(Cause.CONTAINERD_FAILED, f"containerd's CRI plugin does not answer on {socket}")
    return Waiting("waiting for containerd", patience=_CRI_SECONDS, then=then, poll=0.2)


@dataclass(frozen=True, kw_only=True)
class ContainerdRuntime(HostStep):
    needs: Needs
    also_cdi: bool  # Compute domains need it, whatever the allocator does.
    cause = Cause.CONTAINERD_FAILED
    watches = (UNIT, kubelet.UNIT)
    backoff = 30  # Each try restarts containerd twice.

    def _has_default(self, runtimes: Runtimes) -> bool:
        """A default that somebody chose, such as Kata, is not the agent's to change."""
        return self.needs == "cdi" or _fits(runtimes, "default") or not runtimes.default_is_runc

    def _done(self, runtimes: Runtimes) -> bool:
        return self._has_default(runtimes) and (runtimes.cdi or not (self.needs == "cdi" or self.also_cdi))

    def check(self, host: Host) -> Verdict:
        if not (version := containerd.version()):
            return Fine("containerd is not installed; it is configured once it is")
        seen = {"containerd": version}
        configuration = containerd.configuration()
        if not configuration.serves_cri:
            return Fine("containerd's CRI plugin is disabled, so there is nothing to configure", seen=seen)
        if not self._done(configuration.runtimes()):
            return Drifted(
                "CDI is off"
                if self._has_default(configuration.runtimes())
                else "NVIDIA's runtime is not the default"
            )
        unit = systemd.unit(UNIT)
        live = containerd.live(configuration.socket) if unit.active else None
        if live and not self._done(live):
            if containerd.started_after(configuration) and not containerd.edit_is_open():
                why = (
                    f"containerd does not follow {configuration.files[0].path}; its default is {live.default}"
                )
                raise Failure(self.cause, why)
            return Drifted("containerd runs with an older configuration")
        if containerd.edit_is_open():
            return Drifted("containerd has yet to prove its new configuration")
        if unit.active and not live:
            return _silent_cri(configuration.socket)
        runtimes = live or configuration.runtimes()
        return Fine(
            f"the default runtime is {runtimes.default}, and CDI is {'on' if runtimes.cdi else 'off'}",
            seen=seen,
        )

    def apply(self, host: Host) -> None:
        configuration = containerd.configuration()
        main = configuration.files[0].path
        if why := containerd.objection(main):
            fate = "which are put back" if containerd.undo_edit() else "so they are left alone"
            raise Failure(self.cause, f"containerd refuses its files, {fate}: {why}")
        if not self._done(configuration.runtimes()):
            binary = programs.find("nvidia-container-runtime") or "/usr/bin/nvidia-container-runtime"
            containerd.edit(
                *configuration.with_nvidia(binary, as_default=not self._has_default(configuration.runtimes()))
            )
            if why := containerd.objection(main):
                containerd.undo_edit()
                containerd.close_edit()
                raise Failure(
                    self.cause, f"containerd refuses the edited file, so the old one is back: {why}"
                )
        live = containerd.live(configuration.socket)
        # One that is down is started only if an interrupted restart of this step's left it so.
        if (state.owes(UNIT) or systemd.unit(UNIT).running) and not (live and self._done(live)):
            self._restart(configuration.socket)
        state.settle(UNIT)
        containerd.close_edit()

    def _restart(self, socket: str) -> None:
        if systemd.unit(UNIT).active:
            if others := systemd.stopped_with(UNIT):
                raise Failure(
                    Cause.RESTART_OWED,
                    f"its files are ready, but a restart would take {', '.join(others)} with it",
                )
            if (
                systemd.get(UNIT, "KillMode", interface="Service") not in ("process", "none")
                and kubelet.find()
            ):
                raise Failure(
                    Cause.RESTART_OWED,
                    "its files are ready, but with its KillMode a restart would end all pods",
                )
        note("restarting containerd; containers keep running")
        state.owe(UNIT)
        try:
            restart_containerd(socket)
        except Failure as failure:
            if failure.transient or not containerd.undo_edit():
                raise
            restart_containerd(socket)
            state.settle(UNIT)
            containerd.close_edit()
            raise Failure(
                self.cause, f"{failure.message}; it runs again with its old configuration"
            ) from None


def restart_containerd(socket: str) -> None:
    systemd.start(UNIT, Cause.CONTAINERD_FAILED, restart=True)
    deadline = time.monotonic() + _CRI_SECONDS
    while not containerd.live(socket):
        if not systemd.unit(UNIT).active:
            raise Failure(Cause.CONTAINERD_FAILED, systemd.obituary(UNIT))
        if time.monotonic() > deadline:
            raise Failure(Cause.CONTAINERD_FAILED, f"containerd's CRI plugin does not answer on {socket}")
        time.sleep(0.05)


@dataclass(frozen=True, kw_only=True)
class InjectionFits(HostStep):
    """Otherwise kubelet would list the GPUs, and pods would start without them."""

    needs: Needs
    managed: bool
    cause = Cause.RUNTIME_MISMATCH
    watches = (UNIT,)

    def check(self, host: Host) -> Verdict:
        seen = {}
        if (running := kubelet.find()) and running.machine.name:
            socket = str(running.machine.seen("/run/containerd/containerd.sock"))
        elif (version := containerd.version()) and (configuration := containerd.configuration()).serves_cri:
            socket, seen["containerd"] = configuration.socket, version
        elif self.managed:
            why = "kubelet does not use containerd; configure its runtime, and set toolkit.enabled to false"
            raise Failure(self.cause, why)
        else:
            return Fine("the runtime is not containerd, and is left to its owner")
        if not (live := containerd.live(socket)):
            return _silent_cri(socket)
        if _fits(live, self.needs):
            how = "CDI" if self.needs == "cdi" else f"the default runtime, {live.default}"
            return Fine(f"pods get their GPUs through {how}", seen=seen)
        if self.needs == "cdi":
            raise Failure(
                self.cause,
                "the allocator needs CDI; set enable_cdi in containerd, or toolkit.enabled to true",
            )
        raise Failure(
            self.cause,
            f"only NVIDIA's runtime reads the plugin's variable, and the default runtime is {live.default}; "
            "change containerd's default_runtime_name, or set devicePlugin.deviceListStrategy to cdi-cri",
        )
