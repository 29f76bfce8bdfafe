"""The most links, lanes and ports that this machine has had, which outlast a reboot.

Where no size says what the machine should have, a link that a reboot does not cure would otherwise pass.
"""

from contextlib import suppress

from msgspec import Struct

from nodeagent.health.fitness.history import History, Track, Tracks
from nodeagent.model import paths
from nodeagent.model.errors import Failure
from nodeagent.model.figures import PORT_ACTIVE, Figure
from nodeagent.system import identity, pci_bus
from nodeagent.system.stored import store

_OF_GPUS = (Figure.NVLINKS_UP, Figure.PCIE_WIDTH)


class Baseline(Struct, frozen=True, rename="camel"):
    version: int = 1
    machine: str = ""
    size: str | None = None
    gpus: dict[str, dict[str, int]] = {}  # Each figure's best, by the GPU's address.
    ports: tuple[str, ...] = ()  # Those that have been active.
    active_ports: int = 0  # The most that were active together.


def _machine() -> str:
    gpus, _ = pci_bus.nvidia_devices()
    # The models count, so that other cards begin anew. Their number does not, as a GPU may be lost.
    return identity.machine(gpus=tuple({gpu.device: gpu for gpu in gpus or ()}.values()))


def of_history(history: History, machine: str) -> Baseline:
    gpus = {
        address: {figure.value: tracks[figure].best for figure in _OF_GPUS}
        for address, tracks in history.gpus.items()
    }
    ports = [name for name, port in history.ports.items() if port[Figure.PORT_STATE].best >= PORT_ACTIVE]
    return Baseline(
        machine=machine,
        size=history.size,
        gpus=gpus,
        ports=tuple(ports),
        active_ports=history.active_ports.best,
    )


def history_of(baseline: Baseline, load: str) -> History:
    """A history that has no reading yet, and knows each figure's best."""
    return History(
        load=load,
        size=baseline.size,
        gpus={
            address: Tracks({figure: Track(best=best) for figure, best in figures.items()})
            for address, figures in baseline.gpus.items()
        },
        ports={name: Tracks({Figure.PORT_STATE.value: Track(best=PORT_ACTIVE)}) for name in baseline.ports},
        active_ports=Track(best=baseline.active_ports),
    )


def new_history(load: str, size: str | None = None) -> History:
    """A history that knows the stored figures, unless those are of another machine or another VM size."""
    with suppress(Failure, OSError):
        baseline = store.read(paths.BASELINE, Baseline)
        if baseline and baseline.machine == _machine() and size in (None, baseline.size):
            return history_of(baseline, load)
    return History(load=load, size=size)


def keep(history: History) -> None:
    """Stores the history's best figures, if they are news. Raises Failure or OSError."""
    if history.gpus:
        baseline = of_history(history, _machine())
        store.change(paths.BASELINE, Baseline(), lambda _: baseline)
