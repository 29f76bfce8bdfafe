"""Judges the GPUs' health, and withholds the plugin after a fault. This waits for no other step or plan."""

import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nodeagent.allocators import exclusive
from nodeagent.config.schema import Health
from nodeagent.config.schema import Kubelet as KubeletSettings
from nodeagent.engine.step import Drifted, Fine, Verdict, Waiting, held
from nodeagent.health import checks, faults, knowledge, ledger, paused
from nodeagent.health.checks import Check
from nodeagent.health.findings import Finding
from nodeagent.health.memory import HealthMemory, take_snapshot
from nodeagent.health.ruling import Known, Ruling, rule
from nodeagent.kube import kubelet, plugins
from nodeagent.kube.plugins import ALLOCATORS, DEVICE_PLUGIN
from nodeagent.model import paths
from nodeagent.model.errors import Cause, Failure, Severity
from nodeagent.model.events import EVIDENCE, FITNESS, HARDWARE
from nodeagent.model.status import PAUSED_PREFIX, Milestone
from nodeagent.nvidia import cuda
from nodeagent.nvidia.fabric import FABRIC_MANAGER
from nodeagent.nvidia.host import Host, HostStep
from nodeagent.nvidia.kernel import xids
from nodeagent.system import identity, pci_bus
from nodeagent.system.stored import records, state
from nodeagent.system.units import systemd
from nodeagent.system.units.machines import Machine

# The allocators' units do not start while this file exists, so that systemd cannot bring one back.
WITHHELD = "/run/nodeagent-withheld"
_NVML_SECONDS = 10
_SILENT_SECONDS = 15
_PLUGIN_SECONDS = 1.5  # The plugin hears of an Xid as the agent does, and gets this long to withdraw the GPU.


def flag_in(machine: Machine) -> Path:
    """The path by which the host reaches a machine's `WITHHELD` file."""
    return machine.view / WITHHELD.removeprefix("/")


def _withheld(blocking: Failure) -> Failure:
    return Failure(blocking.cause, f"{blocking.message}; the plugin is withheld")


def withholding(host: Host, settings: Health) -> Failure | None:
    """Why no allocator may be started, or restarted. It looks anew, since an Xid may be a moment old."""
    if settings.on_fault != "withhold":
        return None
    blocking = rule(knowledge.gather(host, settings, expected_gpus=None)).blocking_failure
    return _withheld(blocking) if blocking else None


def has_recovered(host: Host, settings: Health, listed: set[str], since: float) -> bool:
    """Whether each GPU that the plugin has withdrawn since it started had only temporary faults."""
    survey = host.nvml.last  # Read once, because clearing the faults drops it from another thread.
    gpus = survey.gpus if survey else ()
    withdrawn = {gpu.address for gpu in gpus if gpu.devices - listed}
    seen = faults.without_superseded(host.kernel_log.seen())
    recent = [event for event, each in seen.items() if each.at > since]
    mild = {event.pci for event in recent if xids.passes(event, settings)}
    grave = {event.pci for event in recent if not xids.passes(event, settings)}
    had_only_mild_xids = bool(withdrawn) and withdrawn <= mild - grave
    return had_only_mild_xids and not ledger.verdicts(host, settings, [])


def _restart_if_short(host: Host) -> None:
    """Mark the device plugin for a restart if it lacks a GPU. Only a restart makes it offer one again."""
    running = kubelet.find()
    survey = host.nvml.last
    if not running:
        return
    unit = running.machine.unit(DEVICE_PLUGIN.unit)
    if not systemd.unit(unit).active:
        return
    listed = running.allocatable()
    if survey:
        offered = survey.whole(listed) + len(listed - survey.uuids)
        if offered >= len(survey.gpus) + len(survey.lost):
            return
    state.mark_unfinished(unit)


def clear(host: Host) -> None:
    """Forget this boot's faults once the operator has reset the GPUs, and have them offered again."""
    if any(each.is_gpu_fault for each in ledger.load().faults if each.boot_id == identity.boot_id()):
        with suppress(Failure):  # A kubelet that comes back has the same effect.
            _restart_if_short(host)
    ledger.clear(host)


def _is_paused() -> bool:
    """Whether the agent is paused. A record that cannot be read counts as no pause, so as to hide no fault.

    During a pause the engine applies nothing.
    """
    with suppress(Failure, OSError):
        return records.pause() is not None
    return False


def _flags() -> list[Path]:
    return [flag_in(machine) for machine in kubelet.places()]


def _exposes(host: Host, ruling: Ruling) -> bool:
    """Whether a pod could still be given a blocked GPU. Only the device plugin can leave one out."""
    try:
        if not (serving := plugins.serving()):
            return False
        running, plugin = serving
        if plugin is not DEVICE_PLUGIN or ruling.gpus is None:
            return True
        gpus = {gpu.address: gpu for gpu in host.nvml.survey_with(set(), _NVML_SECONDS).gpus}
        listed = running.allocatable()
    except Failure:
        return True
    return any(address not in gpus or gpus[address].devices & listed for address in ruling.gpus)


def _let_plugin_react(host: Host) -> None:
    """Sleep until the device plugin has had its time to withdraw a GPU after the latest Xid."""
    latest = max((each.at for each in host.kernel_log.seen().values()), default=0)
    remaining = latest + _PLUGIN_SECONDS - time.monotonic()
    time.sleep(max(0, min(_PLUGIN_SECONDS, remaining)))


@dataclass(frozen=True, kw_only=True)
class Healthy(HostStep):
    id: str = "health"
    summary: str = "GPU health"
    milestone: Milestone = "ready"
    settings: Health
    cluster: KubeletSettings
    expected_gpus: int | None = None  # As the configuration has it.
    feature_warnings: tuple[Check, ...] = ()
    role = "health"
    cause = Cause.GPU_NEEDS_RESET
    watches = (
        EVIDENCE,
        FITNESS,
        str(paths.SELF_TEST),
        HARDWARE,
        pci_bus.DEVICES,
        FABRIC_MANAGER,
        *(each.unit for each in ALLOCATORS),
        kubelet.DEVICE_PLUGINS,
    )
    interval = 10
    repairs = False
    backoff = 0.05  # A plugin that could not be stopped is tried again within seconds.
    urgent = True

    def _should_withhold(self, ruling: Ruling) -> bool | None:
        """Whether the plugin is to be withheld, or None where too little is known to change anything."""
        if self.settings.on_fault != "withhold" or ruling.is_clear:
            return False
        return True if ruling.blocking_failure else None

    def check(self, host: Host) -> Verdict:
        known = knowledge.gather(host, self.settings, self.expected_gpus)
        ruling = rule(known)
        host.memory(HealthMemory).ruling = ruling
        host.memory(HealthMemory).findings = findings = self._findings(host, known)
        should_withhold = self._should_withhold(ruling)
        blocking = ruling.blocking_failure
        if should_withhold is not None and not _is_paused():
            if any(flag.exists() != should_withhold for flag in _flags()):
                return Drifted(blocking.message if blocking else "no fault stands")
            if should_withhold and blocking and _exposes(host, ruling):
                return Drifted(f"{blocking.message}; withholding the plugin")
        if blocking:
            is_withheld = should_withhold and not _is_paused() and not plugins.serving()
            failure = _withheld(blocking) if is_withheld else blocking
            # For an outage, the step that has met it says more, and its error is the one to show.
            is_fault = blocking not in known.outages
            severity: Severity = failure.severity if is_fault else "degraded"
            return held(Failure(failure.cause, failure.message, severity=severity), poll=2)
        return self._lesser_trouble(host, known, findings) or Fine("no fault stands")

    def _findings(self, host: Host, known: Known) -> list[Finding]:
        """The faults, and then the checks' warnings."""
        found = [Finding("error", each.cause, each.message, fault.pci) for fault, each in known.faults]
        remarks = checks.run(take_snapshot(host, self.settings), self.feature_warnings).remarks
        return found + [remark for remark in remarks if remark.severity == "warning"]

    def _lesser_trouble(self, host: Host, known: Known, findings: list[Finding]) -> Waiting | None:
        """The verdict on trouble that is no reason to keep pods away, or is none yet."""
        if known.faults:
            _, worst = known.faults[0]
            return held(worst, poll=self.interval)
        if host.nvml.silent_for() > _SILENT_SECONDS and cuda.has_worked():
            why = f"NVML has not answered for {_SILENT_SECONDS} s"
            return held(Failure(Cause.NVML_HUNG, why, severity="degraded"))
        if known.suspicions:
            suspicion = known.suspicions[0].message
            if _is_paused():
                return Waiting(PAUSED_PREFIX + suspicion, for_pause=True)
            return Waiting(f"taking a second look: {suspicion}")
        if _is_paused() and cuda.has_worked() and not paused.may_open_gpus():
            return paused.NOT_ASKED
        if self.settings.nvml_events is False and (why_blind := host.kernel_log.blind):
            why = f"{why_blind}, so no Xid is seen"
            return held(Failure(Cause.HEALTH_UNKNOWN, why, severity="degraded"), poll=self.interval)
        for remark in findings:
            # The step of the milestone `fit` reports hardware that is unfit.
            if remark.cause is not Cause.UNFIT:
                return held(Failure(remark.cause, remark.message, severity="warning"), poll=self.interval)
        return None

    def apply(self, host: Host) -> None:
        ruling = host.memory(HealthMemory).ruling
        if not (self._should_withhold(ruling) and ruling.blocking_failure):
            for flag in _flags():
                flag.unlink(missing_ok=True)
            return
        try:
            self._withhold(host, ruling)
        except (Failure, OSError) as error:
            obstacle = Failure.of(error).message
            why = f"{ruling.blocking_failure.message}; the plugin could not be withheld: {obstacle}"
            raise Failure(ruling.blocking_failure.cause, why) from None

    def _withhold(self, host: Host, ruling: Ruling) -> None:
        try:
            for flag in _flags():
                flag.touch()
        finally:
            if ruling.gpus and _exposes(host, ruling):
                _let_plugin_react(host)
            if _exposes(host, ruling) and (serving := plugins.serving()):
                running, plugin = serving
                exclusive.withdraw(running, plugin, self.cluster)
