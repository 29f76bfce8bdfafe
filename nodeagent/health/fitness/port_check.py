"""The check of the InfiniBand ports. It is a pure function of their history."""

from collections.abc import Iterator

from nodeagent.health.fitness.history import History, Tracks
from nodeagent.health.fitness.remarks import Remark, once_it_lasts, worst
from nodeagent.health.fitness.standard import Standard
from nodeagent.model.figures import PORT_ACTIVE, Figure
from nodeagent.model.fitness import Result

_HOUR = 3600
_FLAP_HOURS = 3
_STATES = {None: "is gone", 1: "is down", 2: "waits for a subnet manager", 3: "is armed, and not active"}


def _has_been_active(port: Tracks) -> bool:
    return port[Figure.PORT_STATE].best >= PORT_ACTIVE


def _count(history: History, wanted: int, standard: Standard) -> Remark:
    active = history.active_ports
    if (active.value or 0) >= wanted:
        return Remark("OK", f"{active.value} of {wanted} InfiniBand ports are active")
    details = []
    for name, port in history.ports.items():
        state = port[Figure.PORT_STATE].value
        is_needed = standard.expect.infiniband_ports or _has_been_active(port)
        if state != PORT_ACTIVE and is_needed:
            details.append(f"{name} {_STATES.get(state, 'is not active')}")
    if not history.ports:
        details.append("the kernel lists no adapter, so its driver may be missing")
    elif len(history.ports) < wanted:
        details.append(f"the kernel lists only {len(history.ports)}")
    why = f"only {active.value} of {wanted} InfiniBand ports are active ({', '.join(details)})"
    have_trained = any((count or 0) >= wanted for _, count in active.changes)
    if have_trained:  # So this is no slow start.
        return Remark("ERROR", why)
    return once_it_lasts(why, active.lasted(lambda count: count < wanted), standard)


def _of_port(name: str, port: Tracks, standard: Standard) -> Iterator[Remark]:
    limits = standard.settings.thresholds
    rate = port[Figure.PORT_GBPS].value
    wanted_rate = standard.expect.infiniband_gbps or 0
    if port[Figure.PORT_STATE].value == PORT_ACTIVE and rate is not None and rate < wanted_rate:
        yield Remark("ERROR", f"{name} runs at {rate} Gb/s, and should run at {wanted_rate}")
    if port[Figure.PORT_FLAPS].growth(_FLAP_HOURS * _HOUR) >= limits.infiniband_flaps:
        yield Remark(
            "ERROR", f"{name} went down {limits.infiniband_flaps} or more times in {_FLAP_HOURS} hours"
        )
    if port[Figure.PORT_SYMBOL_ERRORS].growth(_HOUR) >= limits.infiniband_symbol_errors:
        yield Remark(
            "ERROR", f"{name} had {limits.infiniband_symbol_errors} or more symbol errors in an hour"
        )
    if port[Figure.PORT_ERRORS].growth(_HOUR) >= limits.infiniband_errors:
        yield Remark("WARNING", f"{name} had {limits.infiniband_errors} or more link errors in an hour")


def result(history: History, standard: Standard) -> Result:
    """Where the size promises no count, only ports that have been active count. Others may lack a cable."""
    wanted = standard.expect.infiniband_ports
    if wanted is None:
        wanted = history.active_ports.best
    if history.active_ports.value is None:
        return Result("infiniband", "SKIPPED", None, "the ports have not been read")
    if not wanted:
        return Result("infiniband", "SKIPPED", None, "no InfiniBand port is expected")
    remarks = [_count(history, wanted, standard)]
    for name, port in history.ports.items():
        if _has_been_active(port):
            remarks += _of_port(name, port, standard)
    return worst("infiniband", None, remarks)
