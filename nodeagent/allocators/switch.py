"""What a new allocator needs, on a node where the old one can go on serving without it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from nodeagent.allocators import exclusive
from nodeagent.engine.memory import Memory
from nodeagent.engine.step import Drifted, Fine, Verdict
from nodeagent.kube import kubelet
from nodeagent.kube.plugins import Plugin
from nodeagent.model.errors import Failure
from nodeagent.nvidia.host import Host, HostStep


class _Obstacles(Memory):
    """Why a new allocator cannot take over yet, by its unit and the step that has failed."""

    def __init__(self) -> None:
        self.failures: dict[tuple[str, str], Failure] = {}


@dataclass(frozen=True, kw_only=True)
class NeededForSwitch(HostStep):
    """Runs `need`. Its failure is only a pending change, by which the allocator's step keeps the old one."""

    need: HostStep
    plugin: Plugin
    interval = 60

    @contextmanager
    def _holding_the_switch(self, host: Host) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            running = kubelet.find()
            old = exclusive.predecessor(running, self.plugin) if running else None
            if not old:
                raise
            why = f"{failure.message}; the {old.title} stays"
            pending = Failure(failure.cause, why, transient=failure.transient, severity="pending")
            host.memory(_Obstacles).failures[self.plugin.unit, self.id] = pending
            raise pending from None

    def check(self, host: Host) -> Verdict:
        with self._holding_the_switch(host):
            verdict = self.need.check(host)
        if isinstance(verdict, Fine):
            host.memory(_Obstacles).failures.pop((self.plugin.unit, self.id), None)
        return verdict

    def apply(self, host: Host) -> None:
        with self._holding_the_switch(host):
            self.need.apply(host)
            verdict = self.need.check(host)
            if isinstance(verdict, Drifted):
                raise Failure(self.need.cause, verdict.message)

    def for_image(self) -> HostStep | None:
        return self if self.need.for_image() else None


def needed(step: HostStep, plugin: Plugin | None, last_served: str | None) -> HostStep:
    """Wrap `step` in `NeededForSwitch` if `plugin` is to replace the unit that has served last."""
    if not plugin or last_served in (None, plugin.unit):
        return step
    return NeededForSwitch(
        id=step.id,
        summary=step.summary,
        after=step.after,
        milestone=step.milestone,
        retry_seconds=step.retry_seconds,
        need=step,
        plugin=plugin,
    )


def obstacle(host: Host, plugin: Plugin) -> Failure | None:
    """The failure that keeps `plugin` from taking over from the old allocator, if there is one."""
    for (unit, _step_id), failure in list(host.memory(_Obstacles).failures.items()):
        if unit == plugin.unit:
            return failure
    return None
