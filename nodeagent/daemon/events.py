"""The event sources. They only wake the loop; the steps' timers cover whatever is lost."""

import os
import select
import signal
import threading
from collections.abc import Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from nodeagent.daemon.loop import RELOAD, STOP
from nodeagent.health import lookout
from nodeagent.kube.distributions import flex
from nodeagent.model.errors import Failure
from nodeagent.model.events import HARDWARE
from nodeagent.model.log import log
from nodeagent.plan.features import PLUGINS
from nodeagent.system.filewatch import FileWatch
from nodeagent.system.netlink import Uevents
from nodeagent.system.units import systemd
from nodeagent.system.units.bus import Bus
from nodeagent.system.units.machines import HOST, Machine

_SIGNALS = {signal.SIGHUP: RELOAD, signal.SIGTERM: STOP, signal.SIGINT: STOP}
_RECONNECT_SECONDS = 1.0


class Events:
    def __init__(self, longest_wait: float | None = None) -> None:
        self._longest_wait = longest_wait
        self._queue: SimpleQueue[str] = SimpleQueue()
        self._reader, self._writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._buses: dict[Machine, tuple[Bus, set[str]]] = {}
        self._unit_states: dict[tuple[Machine, str], object] = {}
        self._files = FileWatch()
        signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        for number in _SIGNALS:
            signal.signal(number, lambda number, _: self._queue.put(_SIGNALS[signal.Signals(number)]))
        threading.Thread(target=self._follow_hardware, name="uevents", daemon=True).start()
        threading.Thread(target=self._files.follow, args=(self.tell,), name="files", daemon=True).start()
        threading.Thread(
            target=lookout.follow, args=(self.tell, PLUGINS), name="lookout", daemon=True
        ).start()

    def tell(self, *events: str) -> None:
        for event in events:
            self._queue.put(event)
        self.wake()

    def wake(self) -> None:
        with suppress(BlockingIOError):
            os.write(self._writer, b"\0")

    def wait(self, seconds: float, watched: set[str]) -> set[str]:
        """Sleeps until something happens. Returns signals, and what has changed among `watched`."""
        seconds = min(seconds, self._longest_wait or seconds)
        units = {name for name in watched if name.endswith((".service", ".path"))}
        places = ["", *(str(machine.disk) for machine in flex.running())]
        self._files.watch({place + name: name for name in watched if name[0] == "/" for place in places})
        if not (events := self._unit_events(units)):
            if len(self._buses) <= len(flex.running()):
                seconds = min(seconds, _RECONNECT_SECONDS)
            select.select(
                [self._reader, *(bus.fileno() for bus, _ in self._buses.values())], [], [], max(seconds, 0)
            )
            events = self._unit_events(units)
        with suppress(BlockingIOError):
            os.read(self._reader, 65536)
        while not self._queue.empty():
            events.add(self._queue.get())
        return events

    def _unit_events(self, units: set[str]) -> set[str]:
        """A unit in Flex Node's machine counts under its bare name."""
        events: set[str] = set()
        for machine in {HOST, *flex.running(), *self._buses}:
            try:
                events |= self._heard(machine, units)
            except Failure:
                if machine in self._buses:
                    self._buses.pop(machine)[0].close()
        return events

    def _heard(self, machine: Machine, units: set[str]) -> set[str]:
        if machine not in self._buses:
            self._buses[machine] = Bus(machine), set()
        bus, known = self._buses[machine]
        # Whatever happened to a unit before it was listened to is unknown.
        new = units - known
        for unit in new:
            bus.listen_to_unit(unit)
            known.add(unit)
        changed = {unit for unit, body in bus.signals() if self._is_news(machine, unit, body)}
        # The agent is stopped late in a shutdown, and must not mend what systemd stops before it.
        return {STOP} if changed and systemd.is_shutting_down() else new | changed

    def _is_news(self, machine: Machine, unit: str, signal: Sequence[Any]) -> bool:
        """Whether a unit's PropertiesChanged tells of a change of its state or its job.

        Asking about a unit that is not loaded, such as a disabled kubelet, makes systemd announce every
        unit that it depends on. A step that watches one of those would wake itself for ever.
        """
        interface, properties = signal[0], signal[1]
        if interface != "org.freedesktop.systemd1.Unit":
            return False  # It comes with one for that interface.
        state = [
            properties.get(key) for key in (b"ActiveState", b"SubState", b"StateChangeTimestamp", b"Job")
        ]
        before = self._unit_states.get((machine, unit))
        self._unit_states[machine, unit] = state
        return state != before

    def _follow_hardware(self) -> None:
        try:
            uevents = Uevents()
            while True:
                if uevents.next():
                    self.tell(HARDWARE)
        except Exception as error:
            log.warning(f"device events are not available, so changes are found by timer: {error}")
