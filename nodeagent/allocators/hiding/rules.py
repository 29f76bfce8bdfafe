"""Chooses how to carry out a ruling: by hiding some GPUs from the plugin, or by stopping the plugin."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from msgspec import Struct

from nodeagent.health.ruling import Ruling
from nodeagent.model.gpus import Gpu, Survey, short_address

MOST_FAILURES = 2  # The first may be a list that the plugin's predecessor has left behind.


class Hidden(Struct, frozen=True, rename="camel"):
    """What the plugin may not see."""

    version: int = 1
    gpus: frozenset[str] = frozenset()  # PCI addresses, as a survey spells them.
    minors: frozenset[int] = frozenset()  # Each N of a /dev/nvidiaN that is covered.
    is_all: bool = False  # Whether that leaves the plugin no GPU.
    failures: int = 0  # How often the plugin has been stopped for offering one of them all the same.


@dataclass(frozen=True)
class Measures:
    hidden: Hidden = field(default_factory=Hidden)
    stops_plugin: bool = False


NO_MEASURES = Measures()


@dataclass(frozen=True, kw_only=True)
class Situation:
    in_force: Measures = NO_MEASURES
    survey: Survey | None = None  # NVML's last answer.
    nodes: frozenset[int] = frozenset()  # The minor of each /dev/nvidiaN that exists.
    left_out: frozenset[str] = frozenset()  # The GPUs that a device plugin which offers others does not.
    uses_dra: bool = False
    uses_variable: bool = False  # Whether pods get their GPUs by NVIDIA_VISIBLE_DEVICES.


def visible(survey: Survey, hidden: Iterable[str]) -> tuple[Gpu, ...]:
    """The GPUs that answer, and that are not at the `hidden` addresses."""
    addresses = {short_address(address) for address in hidden}
    return tuple(gpu for gpu in survey.gpus if gpu.address not in addresses)


def forbidden(listed: set[str], survey: Survey, hidden: Hidden) -> set[str]:
    """The devices in `listed` that belong to no visible GPU. A lost GPU cannot tell which are its own."""
    allowed = (*visible(survey, hidden.gpus), *survey.ignored)
    return listed - {name for gpu in allowed for name in (gpu.uuid, *gpu.devices)}


def _to_hide(ruling: Ruling, situation: Situation, survey: Survey) -> frozenset[str]:
    before = situation.in_force.hidden.gpus
    if not ruling.blocking_failure:
        gpus = set()
    elif ruling.gpus is None:
        gpus = {gpu.address for gpu in survey.gpus} | before
    else:
        gpus = {short_address(address) for address in ruling.gpus}
    if not ruling.is_certain:
        gpus |= before
    # The device plugin withdraws a suspect by itself, and a restart for another GPU would make it forget.
    suspects = {short_address(address) for address in ruling.suspects}
    if gpus:
        gpus |= suspects & situation.left_out
    return frozenset(gpus | (suspects & before))


def _hiding(gpus: frozenset[str], situation: Situation, survey: Survey) -> Hidden:
    """Cover every node but those of the GPUs that stay, because a lost GPU cannot tell its minor."""
    before = situation.in_force.hidden
    staying = visible(survey, gpus)
    minors = situation.nodes | before.minors | {gpu.minor for gpu in survey.gpus}
    minors -= {gpu.minor for gpu in (*staying, *survey.ignored)}
    failures = before.failures if gpus == before.gpus else 0
    return Hidden(gpus=gpus, minors=minors, is_all=not staying, failures=failures)


def _is_hidden_already(ruling: Ruling, hidden: Hidden) -> bool:
    if ruling.gpus is None:
        return hidden.is_all
    return {short_address(address) for address in ruling.gpus} <= hidden.gpus


def decide(ruling: Ruling, situation: Situation) -> Measures:
    """The measures that keep pods from the blocked GPUs, and from as few others as possible.

    Nothing is given back while the ruling is uncertain.
    """
    in_force, survey = situation.in_force, situation.survey
    stop = replace(in_force, stops_plugin=True)
    if not ruling.blocking_failure and not ruling.is_clear:
        return in_force
    if ruling.is_outage or (in_force.stops_plugin and not ruling.is_certain):
        # A device plugin that is stopped forgets the suspects that it has withdrawn.
        withdrawn = {short_address(address) for address in ruling.suspects} & situation.left_out
        if survey and withdrawn:
            return Measures(_hiding(in_force.hidden.gpus | withdrawn, situation, survey), stops_plugin=True)
        return stop
    if not survey:
        if ruling.is_clear:
            return NO_MEASURES
        return in_force if _is_hidden_already(ruling, in_force.hidden) else stop
    if not (gpus := _to_hide(ruling, situation, survey)):
        return stop if ruling.blocking_failure else NO_MEASURES
    hidden = _hiding(gpus, situation, survey)
    # The DRA driver runs on with no GPU, because kubelet cannot end a pod that has a claim without it.
    is_useless = hidden.is_all and not situation.uses_dra
    # NVIDIA's runtime asks NVML about every GPU of the host, so one lost GPU fails each container.
    fails_every_pod = situation.uses_variable and bool(survey.lost)
    has_given_up = hidden.failures >= MOST_FAILURES
    return Measures(hidden, stops_plugin=is_useless or fails_every_pod or has_given_up)
