"""Begins the swap of a staged driver, for `upgrade`, `rollback` and driver.version alike."""

from dataclasses import replace

from nodeagent.kube import kubelet
from nodeagent.kube.distributions import flex
from nodeagent.model import paths
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.facts import Release, Upgrade
from nodeagent.model.status import Status, StepStatus, outcome, steps_of
from nodeagent.system.stored import store
from nodeagent.system.units import systemd

# While one of these errors is present no driver can be tried, and another version would not end it.
_OBSTACLES = (Cause.GPU_LOST.label, Cause.REBOOT_REQUIRED.label)


def judged_steps(status: Status) -> list[StepStatus]:
    """The steps that show whether a driver works."""
    return [step for step in status["steps"] if step["milestone"] == "driver" or step["role"] == "allocator"]


def _kubelet_is_starting() -> bool:
    units = map(systemd.unit, (kubelet.unit_name(), *flex.UNITS))
    return any(unit.running or unit.has_job for unit in units)


def is_settled(status: Status) -> bool:
    """Whether the daemon has got as far as it can, so that the status shows how well the old driver does."""
    steps = steps_of(status, "ready")
    states = {step["state"] for step in steps}
    if status["state"] == "stopped" or "running" in states or not outcome(status, "driver"):
        return False
    if any(step["state"] == "waiting" for step in judged_steps(status)):
        return False
    if any(step["role"] == "kubelet" and step["state"] == "waiting" for step in steps):
        return not _kubelet_is_starting()
    is_blocked = "failed" in states or "waiting" in states
    return is_blocked or "pending" not in states


def refuse_if_untestable(status: Status) -> None:
    """Raise Failure if the node has an error under which no new driver could be tested."""
    for step in steps_of(status, "driver"):
        if step["state"] == "failed" and (error := step["error"]) and error["name"] in _OBSTACLES:
            why = f"E{error['code']} stood before the change, and no new driver can be tried until it ends"
            raise Failure(Cause.UPGRADE_REFUSED, f"{why}: {error['message']}")


def troubled_steps(status: Status) -> dict[str, str]:
    """The steps that the old driver did not pass, with their states. The new one is not blamed for them."""
    steps = judged_steps(status)
    if any(step["error"] and step["error"]["name"] == Cause.GPU_LOST.label for step in steps):
        return {step["id"]: "failed" for step in steps}  # After a reload, any step may meet the lost GPU.
    return {step["id"]: step["state"] for step in steps if step["state"] not in ("done", "warning")}


def begin(
    present: Upgrade, target: Release, way_back: Release | None, status: Status, by_command: bool
) -> None:
    """Records the swap. The daemon's ordinary steps carry it out, so a crash needs no code of its own."""
    record = Upgrade(
        now=target,
        previous=way_back,
        module=target.module,
        configured=present.configured,
        overrides=by_command,
        system=present.system,
        untagged=present.untagged,
        before=replace(present, before=None),
        # Halfway through another swap, the status says nothing of the driver that was there at first.
        troubled=present.troubled if present.is_under_way else troubled_steps(status),
    )
    store.save(paths.UPGRADE, record)
