"""A cheap look at what pods depend on, for losses that raise no event. It only makes steps due."""

import time
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

from nodeagent.kube import cri, dra_files, grpc, kubelet
from nodeagent.kube.kubelet import Kubelet
from nodeagent.kube.plugins import Plugin
from nodeagent.model import paths
from nodeagent.model.errors import Failure
from nodeagent.model.events import (
    KUBELET_ANSWERS,
    PLUGINS_ANSWER,
    POD_FILES,
    RUNTIME_ANSWERS,
    STATE,
    TOOLKIT_PROGRAMS,
)
from nodeagent.model.log import log
from nodeagent.nvidia.container import podfiles
from nodeagent.system import processes
from nodeagent.system.units.machines import HOST

SILENT = "silent"
_PERIOD_SECONDS = 10
_GLANCE_SECONDS = 2
LOOK_SECONDS = 4
SILENT_SECONDS = 2 * LOOK_SECONDS


def stays_silent(is_silent: Callable[[float], object]) -> bool:
    """Whether a program misses two calls in a row. One that misses a single call may only be busy."""
    return all(is_silent(LOOK_SECONDS) for _ in range(2))


def plugin_silence(running: Kubelet, seconds: float, plugins: Iterable[Plugin]) -> Failure | None:
    """The failure of the first plugin that listens and does not answer, whoever runs it."""
    for plugin in plugins:
        if socket := running.silent_plugin(plugin.driver, seconds):
            who = processes.describe(grpc.listener(socket) or 0)
            return Failure(plugin.cause, f"the {plugin.title}, {who}, does not answer on {socket}")
    return None


@lru_cache(maxsize=1)
def _runtime_programs(running: Kubelet, _runtime_pid: int) -> tuple[str, ...]:
    """The runtime's programs. Raises LookupError if it does not answer, so that this is not cached."""
    if not (runtime := running.runtime()):
        raise LookupError
    return podfiles.runtime_programs(runtime)


def _dra_plugin(running: Kubelet, plugin: Plugin, driver: str) -> object:
    """A value that changes with a DRA plugin's process and files. A deleted socket shows as no listener."""
    _, service_socket = running.dra_sockets(driver)
    if not (pid := grpc.listener(service_socket)):
        return None
    obstacle = dra_files.obstacle(running, driver, plugin.cause)
    has_checkpoint = dra_files.checkpoint(running, driver).exists()
    return pid, has_checkpoint, obstacle.message if obstacle else None


def _plugins(running: Kubelet, plugins: Sequence[Plugin]) -> object:
    if plugin_silence(running, _GLANCE_SECONDS, plugins):
        return SILENT
    return [_dra_plugin(running, plugin, plugin.driver) for plugin in plugins if plugin.driver]


def glance(plugins: Sequence[Plugin]) -> dict[str, object]:
    """For each event, a value whose change raises it."""
    seen: dict[str, object] = {
        TOOLKIT_PROGRAMS: podfiles.missing(podfiles.TOOLKIT_PROGRAMS),
        STATE: podfiles.identity(paths.STATE),
    }
    if not (running := kubelet.find()):
        return seen | {POD_FILES: podfiles.identities(HOST), KUBELET_ANSWERS: None}
    socket, machine = running.startup.socket, running.machine
    seen[KUBELET_ANSWERS] = SILENT if running.is_silent(_GLANCE_SECONDS) else running.pid
    seen[PLUGINS_ANSWER] = _plugins(running, plugins)
    if cri.is_silent(socket, machine, _GLANCE_SECONDS):
        return seen | {RUNTIME_ANSWERS: SILENT}
    pid = grpc.listener(machine.seen(socket))
    seen[RUNTIME_ANSWERS] = pid
    try:
        programs = _runtime_programs(running, pid or 0)
    except LookupError:
        programs = ()
    in_machine = podfiles.identities(machine, programs)
    on_host = podfiles.identities(HOST) if machine.name else None
    return seen | {POD_FILES: (in_machine, on_host)}


def events_between(before: dict[str, object], now: dict[str, object]) -> list[str]:
    """The events whose values differ between two glances.

    Silence is told each time, because a step may have had an answer between the two.
    """
    return [name for name, value in now.items() if value == SILENT or (name, value) not in before.items()]


def follow(tell: Callable[..., None], plugins: Sequence[Plugin]) -> None:
    """Glance once in each period, for ever, and call `tell` with the events that this raises."""
    known: dict[str, object] = {}
    failed = False
    while True:
        # On the multiples of the period the daemon is awake anyway, for its steps' timers.
        time.sleep(_PERIOD_SECONDS - time.monotonic() % _PERIOD_SECONDS)
        try:
            seen = glance(plugins)
        except Exception as error:  # The thread must outlive whatever it meets.
            if not failed:
                log.warning(f"a look at what pods depend on has failed, and is tried again: {error}")
            failed = True
            continue
        if news := events_between(known, seen):
            tell(*news)
        known |= seen
        failed = False
