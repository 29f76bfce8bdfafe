"""MIG: the mode, and the instances, which no GPU keeps across a reboot."""

import os
from dataclasses import dataclass, field

from nodeagent.allocators import exclusive
from nodeagent.config.schema import Kubelet as KubeletSettings
from nodeagent.config.schema import Mig, Reboot
from nodeagent.engine.step import Drifted, Fine, Verdict, held
from nodeagent.features.mig import layouts
from nodeagent.health.memory import HealthMemory
from nodeagent.kube import kubelet
from nodeagent.kube.distributions import flex
from nodeagent.kube.plugins import ALLOCATORS, DRA_DRIVER
from nodeagent.model.errors import Cause, Failure, Severity
from nodeagent.model.events import HARDWARE
from nodeagent.model.gpus import Gpu, Survey
from nodeagent.model.log import note
from nodeagent.nvidia import cuda
from nodeagent.nvidia.driver.users import DriverUsers
from nodeagent.nvidia.fabric import FABRIC_MANAGER
from nodeagent.nvidia.host import NVML_INTERVAL, Host, HostStep
from nodeagent.nvidia.kernel import devices
from nodeagent.nvidia.nvml import gpu_reset, sessions
from nodeagent.system import device_nodes, identity, processes
from nodeagent.system.stored import state
from nodeagent.system.units import jobs, systemd

_CHILD = "nodeagent.features.mig.partition_child"
# AgentBaker enables kubelet after its GPU steps, so a node that reboots before this exists may never join.
_PROVISIONED = "/opt/azure/containers/provision.complete"
Layout = list[layouts.Placed] | None  # None is MIG off. Empty is MIG on, before the GPU tells its profiles.


def wanted_layouts(mig: Mig, survey: Survey) -> dict[str, Layout]:
    """By UUID. Raises for a layout that cannot be."""
    if beyond := [index for rule in mig.gpus for index in rule.indices if index >= len(survey.gpus)]:
        raise Failure(
            Cause.IMPOSSIBLE_MIG, f"mig.gpus names GPU {beyond[0]}, and there are {len(survey.gpus)}"
        )
    wanted: dict[str, Layout] = {}
    for index, gpu in enumerate(survey.gpus):
        rule = layouts.rule_for(mig, index)
        if not layouts.names_of(rule):
            wanted[gpu.uuid] = None
        elif gpu.mig is None:
            raise Failure(Cause.IMPOSSIBLE_MIG, f"GPU {index}, a {gpu.name}, has no MIG")
        else:
            wanted[gpu.uuid] = layouts.arrange(rule, gpu.profiles) if gpu.profiles else []
    kinds = {profile.name for layout in wanted.values() for profile, _ in layout or []}
    if mig.strategy == "single" and kinds and (len(kinds) > 1 or None in wanted.values()):
        raise Failure(Cause.IMPOSSIBLE_MIG, "mig.strategy is single, which needs one profile on every GPU")
    return wanted


def _is_right(gpu: Gpu, layout: Layout) -> bool:
    """Wherever its instances are placed."""
    if {bool(gpu.mig), bool(gpu.mig_pending)} != {layout is not None}:
        return False
    have = sorted(each.profile if each.uuid else "" for each in gpu.slices)
    return have == sorted(profile.name for profile, _ in layout or []) and layout != []


def _is_pending(gpu: Gpu, layout: Layout) -> bool:
    return bool(gpu.mig) != bool(gpu.mig_pending) == (layout is not None)


def _allocator_units() -> list[str]:
    """Those that run. They list the devices only as they start."""
    return [plugin.unit for plugin in ALLOCATORS if systemd.unit(plugin.unit).running]


def _users(gpus: list[Gpu]) -> list[str]:
    """After a reboot kubelet still lists pods with the slices that are gone, and those do not count."""
    users = [processes.describe(pid) for gpu in gpus for pid in gpu.processes]
    if running := kubelet.find():
        held_now = {name for gpu in gpus for name in gpu.devices}
        claims = DRA_DRIVER.driver if running.has_prepared_claims() else None
        pods = running.pods_with_gpus(devices=held_now, claims=claims)
        users += [f"pod {name}" for name in pods]
    return users


def _can_serve(survey: Survey) -> bool:
    """Whether every GPU has something to give a pod. One in MIG mode with no instance has not."""
    return all(gpu.devices for gpu in survey.gpus)


def _mode_is_pending(addresses: list[str]) -> str:
    return f"the MIG mode of {len(addresses)} GPUs is pending, {addresses[0]} among them"


@dataclass(frozen=True, kw_only=True)
class MigLayout(HostStep):
    id: str = "mig"
    summary: str = "MIG layout"
    mig: Mig
    reboot: Reboot
    kubelet: KubeletSettings
    nvml_seconds: float
    on_aks: bool = False
    users: DriverUsers = field(default_factory=DriverUsers)
    cause = Cause.MIG_FAILED
    interval = NVML_INTERVAL
    watches = (HARDWARE, *flex.UNITS)
    backoff = 15

    def _wrong(self, host: Host) -> list[tuple[Gpu, Layout]]:
        survey = host.nvml.survey(self.nvml_seconds)
        wanted = wanted_layouts(self.mig, survey)
        return [(gpu, wanted[gpu.uuid]) for gpu in survey.gpus if not _is_right(gpu, wanted[gpu.uuid])]

    def _all_users(self, host: Host) -> list[str]:
        return _users(list(host.nvml.survey(self.nvml_seconds).gpus))

    def _severity_of_waiting(self, host: Host) -> Severity:
        return "pending" if _can_serve(host.nvml.survey(self.nvml_seconds)) else "degraded"

    def _serves_until_reboot(self, host: Host, busy: list[str]) -> bool:
        """Whether the node goes on with its old layout. An idle one that reboots by itself does not."""
        is_at_work = bool(busy) or (bool(_allocator_units()) and not self.reboot.automatic)
        return is_at_work and cuda.has_worked() and _can_serve(host.nvml.survey(self.nvml_seconds))

    def _obstacle(self, host: Host, wrong: list[tuple[Gpu, Layout]]) -> Failure | None:
        """Why the layout cannot be changed now, while the node goes on with the one that it has."""
        has_asked_for_reboot = identity.boot_id() in state.load().mig_reboots
        if has_asked_for_reboot and all(_is_pending(*pair) for pair in wrong):
            busy = self._all_users(host)
            if self._serves_until_reboot(host, busy):
                why = _mode_is_pending([gpu.address for gpu, _ in wrong]) + self._no_reboot_while(busy)
                return Failure(Cause.REBOOT_REQUIRED, why, severity="pending")
        if (bar := host.memory(HealthMemory).ruling.bar) and _can_serve(host.nvml.survey(self.nvml_seconds)):
            # A GPU with a fault may destroy its instances, and then make no new ones.
            why = f"the MIG layout stays until this fault ends: {bar.message}"
            return Failure(bar.cause, why, severity="pending")
        if users := _users([gpu for gpu, _ in wrong]):
            why = f"the MIG layout stays, because the GPUs are used by {', '.join(users[:8])}"
            return Failure(Cause.GPUS_BUSY, why, severity=self._severity_of_waiting(host))
        if machine := next(iter(flex.running()), None):
            why = f"the MIG layout stays while {machine.name} runs, which has the device nodes of this one"
            return flex.misfit(machine, why, self._severity_of_waiting(host))
        return None

    def check(self, host: Host) -> Verdict:
        try:
            wrong = self._wrong(host)
        except Failure as failure:
            is_impossible = failure.cause is Cause.IMPOSSIBLE_MIG
            if is_impossible and cuda.has_worked() and _can_serve(host.nvml.survey(self.nvml_seconds)):
                failure.severity = "pending"  # It goes on serving the layout that is there.
            raise
        if wrong and (obstacle := self._obstacle(host, wrong)):
            return held(obstacle, poll=10)
        if wrong:
            return Drifted(f"{len(wrong)} GPUs do not have their layout, {wrong[0][0].address} among them")
        if missing := [*devices.missing_nodes(), *device_nodes.missing_links()]:
            return Drifted(f"{missing[0]} is missing")
        slices = [each.profile for gpu in host.nvml.survey(self.nvml_seconds).gpus for each in gpu.slices]
        stored = state.load()
        if stored.mig_reboots or stored.mig != bool(slices):
            return Drifted("noting the layout", repair=False)
        return Fine(
            ", ".join(f"{slices.count(name)} × {name}" for name in sorted(set(slices))) or "MIG is off"
        )

    def _change_all(self, host: Host) -> None:
        # Twice, because a GPU may tell its profiles only once its mode has changed.
        for _ in range(2):
            if changes := {g.uuid: layout for g, layout in self._wrong(host) if not _is_pending(g, layout)}:
                self._change(host, changes)

    def _may_reset(self, host: Host) -> bool:
        """Whether a mode is pending, and a reset can set it with no reboot and no harm to any work."""
        if not any(_is_pending(gpu, layout) for gpu, layout in self._wrong(host)):
            return False
        if identity.is_azure():  # It gives a guest no way to reset its GPUs.
            return False
        if _allocator_units() or systemd.unit(FABRIC_MANAGER).running:
            return False
        return not self._all_users(host)

    def _partition(self, host: Host, serving: list[str]) -> None:
        try:
            with sessions.kept_closed():
                self._change_all(host)
                if self._may_reset(host) and gpu_reset.reset_all(host.nvml).ok:
                    self._change_all(host)
        except Failure as failure:
            if failure.cause is Cause.GPUS_BUSY:  # The change waits, so the node must serve meanwhile.
                self._start(serving)
            raise

    def apply(self, host: Host) -> None:
        serving = _allocator_units()
        if self._wrong(host):
            self._partition(host, serving)
        if pending := [gpu.address for gpu, layout in self._wrong(host) if _is_pending(gpu, layout)]:
            if busy := self._all_users(host):  # Nothing has changed yet, and the node is at work.
                self._start(serving)
            reboot = self._ask_for_reboot(pending, busy)
            if self._serves_until_reboot(host, busy):
                reboot.severity = "pending"
            raise reboot
        if devices.missing_nodes():
            devices.make_nodes()
        device_nodes.make_links()
        if not self._wrong(host):
            sliced = any(gpu.mig for gpu in host.nvml.survey(self.nvml_seconds).gpus)
            state.update(mig=sliced, mig_reboots=())

    def _start(self, units: list[str]) -> None:
        for unit in units:
            systemd.start(unit, self.cause)

    def _change(self, host: Host, changes: dict[str, Layout]) -> None:
        state.update(mig=True)
        if (running := kubelet.find()) and systemd.drop_in(DRA_DRIVER.unit).exists():
            exclusive.withdraw(running, DRA_DRIVER, self.kubelet)
        monitors = [unit.name for unit in self.users.units if not unit.serves_jobs]
        for unit in (*_allocator_units(), *monitors):
            if systemd.drop_in(unit).exists():
                systemd.stop(unit, self.cause)
        # With the allocators stopped no pod can get a GPU, but one may have got it just before.
        host.nvml.forget()
        if users := _users([gpu for gpu in host.nvml.survey(self.nvml_seconds).gpus if gpu.uuid in changes]):
            why = f"the GPUs are used by {', '.join(users[:8])}"
            raise Failure(Cause.GPUS_BUSY, why, severity=self._severity_of_waiting(host))
        note(f"changing the layout of {len(changes)} GPUs")
        # Each GPU's instances as (profile id, start, size), by its UUID. None turns MIG off.
        places = {
            uuid: None if layout is None else [(profile.id, *place) for profile, place in layout]
            for uuid, layout in changes.items()
        }
        host.nvml.change(_CHILD, places, self.cause, 10 * self.nvml_seconds)
        for unit in _allocator_units():
            state.mark_unfinished(unit)

    def _no_reboot_while(self, busy: list[str]) -> str:
        if not (self.reboot.automatic and busy):
            return ""
        return f"; there is no automatic reboot while GPUs are used by {', '.join(busy[:8])}"

    def _ask_for_reboot(self, addresses: list[str], busy: list[str]) -> Failure:
        why, boot = _mode_is_pending(addresses), identity.boot_id()
        earlier = tuple(each for each in state.load().mig_reboots if each != boot)
        if len(earlier) >= self.reboot.limit:
            return Failure(self.cause, f"{why}, also after {len(earlier)} reboots; no more are asked for")
        state.update(mig_reboots=(*earlier, boot))
        if self.reboot.automatic and not busy:
            provisioning = self.on_aks and not os.path.exists(_PROVISIONED)
            jobs.schedule_reboot(self.reboot.delay_seconds, _PROVISIONED if provisioning else None)
            why += f"; the node reboots within {self.reboot.delay_seconds} s"
            if provisioning:
                why += f" of the end of provisioning, when {_PROVISIONED} appears"
        return Failure(Cause.REBOOT_REQUIRED, why + self._no_reboot_while(busy))
