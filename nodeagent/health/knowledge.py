"""Gathers what is known of the GPUs for the ruling. It never waits for NVML, which may hang."""

from dataclasses import dataclass, field

from nodeagent.config.schema import Health
from nodeagent.health import ledger
from nodeagent.health.faults import Fault
from nodeagent.health.ruling import Known
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.gpus import Trouble
from nodeagent.nvidia import cuda, fabric
from nodeagent.nvidia.host import Host
from nodeagent.system.stored import records

_CONFIRM_SECONDS = 3
_UNLICENSED_SECONDS = 20 * 60  # For so long, NVIDIA lets a vGPU with no licence run at full speed.
_FABRIC_UNSUPPORTED, _FABRIC_COMPLETED = 0, 3


@dataclass
class _Outages:
    host: Host
    may_confirm: bool = True
    confirmed: list[Failure] = field(default_factory=list)
    suspected: list[Failure] = field(default_factory=list)

    def add(
        self, subject: str, failure: Failure | None, at: float, seconds: float = _CONFIRM_SECONDS
    ) -> None:
        """Takes the result of one look, which was made at `at`."""
        is_confirmed = self.host.second_look.confirms(subject, failure is not None, at, seconds)
        if failure:
            self._file(failure, is_confirmed)

    def add_trouble(self, trouble: Trouble | None) -> None:
        if not trouble:
            return
        cause, message = trouble.failure.cause, trouble.failure.message
        failure = Failure(cause, message, reboot=trouble.failure.reboot or cause is Cause.NVML_HUNG)
        self._file(failure, trouble.looks > 1)

    def _file(self, failure: Failure, is_confirmed: bool) -> None:
        (self.confirmed if is_confirmed and self.may_confirm else self.suspected).append(failure)


def _off_the_fabric(host: Host) -> Failure | None:
    for gpu in host.nvml.last.gpus if host.nvml.last else ():
        has_joined = gpu.fabric_state == _FABRIC_COMPLETED and not gpu.fabric_status
        if gpu.fabric_state != _FABRIC_UNSUPPORTED and not has_joined:
            return Failure(Cause.FABRIC_NOT_READY, f"{gpu.address} has left the NVLink fabric")
    return None


def _unlicensed(host: Host) -> Failure | None:
    for gpu in host.nvml.last.gpus if host.nvml.last else ():
        if not gpu.licensed:
            return Failure(Cause.UNLICENSED, f"{gpu.address} has lost its licence")
    return None


def _gone(addresses: list[str]) -> Failure | None:
    why = f"the PCI bus no longer has {', '.join(addresses)}"
    return Failure(Cause.GPUS_MISSING, why, reboot=True) if addresses else None


def _look_for_outages(host: Host, expected_gpus: int | None, outages: _Outages) -> bool:
    """Returns whether everything could be looked at.

    Only a driver that has worked can have an outage. Before that no plugin runs, and a reboot that was asked
    for would be asked for again at every boot.
    """
    nvml, now = host.nvml, host.clock()
    if not cuda.has_worked():
        host.second_look.forget()
        ledger.gone_from_bus(host, expected_gpus, driver_has_worked=False)
        if nvml.trouble and nvml.trouble.failure.reboot:  # The libraries are newer than the loaded module.
            outages.add_trouble(nvml.trouble)
        return True
    outages.add_trouble(nvml.trouble)
    outages.add_trouble(nvml.cuda_trouble)
    outages.add("fabric", _off_the_fabric(host), nvml.surveyed_at)
    outages.add("licence", _unlicensed(host), nvml.surveyed_at, _UNLICENSED_SECONDS)
    outages.add("bus", _gone(ledger.gone_from_bus(host, expected_gpus, driver_has_worked=True)), now)
    outages.add("fabric manager", fabric.outage(), now)
    return nvml.last is not None


def _look_anew_after_pause(host: Host, is_paused: bool) -> None:
    """In a pause the operator may stop fabric manager or reset the GPUs, so no look of that time counts."""
    if host.was_paused and not is_paused:
        host.second_look.forget()
        host.nvml.discount_looks()
    host.was_paused = is_paused


def gather(host: Host, settings: Health, expected_gpus: int | None) -> Known:
    """Whatever the agent cannot look at, for troubles of its own, leaves the knowledge incomplete."""
    outages, restarted = _Outages(host), list[Fault]()
    try:
        is_paused = records.pause() is not None
        _look_anew_after_pause(host, is_paused)
        outages.may_confirm = not is_paused
        is_complete = _look_for_outages(host, expected_gpus, outages) and not is_paused
        restarted = ledger.restarted_fabric(host)
    except (Failure, OSError):
        is_complete = False
    try:
        found = ledger.verdicts(host, settings, restarted)
    except (Failure, OSError):
        found, is_complete = ledger.without_ledger(host, settings, restarted), False
    return Known(found, outages.confirmed, outages.suspected, is_complete)
