"""The metrics of each GPU and each InfiniBand port. No I/O."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import get_args

from nodeagent.health.fitness.history import History, Tracks
from nodeagent.model.figures import PORT_ACTIVE, Figure
from nodeagent.model.fitness import Result
from nodeagent.model.status import DeviceState, Status

Samples = Iterable[tuple[Mapping[str, object], float]]

# Each metric's name, meaning and figure.
_OF_GPUS = (
    ("gpu_nvlinks_up", "The GPU's NVLinks that are up.", Figure.NVLINKS_UP),
    ("gpu_nvlink_errors_total", "Replays and recoveries on its NVLinks.", Figure.NVLINK_ERRORS),
    ("gpu_nvlink_crc_errors_total", "CRC errors on its NVLinks.", Figure.NVLINK_CRC_ERRORS),
    ("gpu_pcie_lanes", "The width of its PCIe link, when that was last awake.", Figure.PCIE_WIDTH),
    ("gpu_pcie_replays_total", "Replays on its PCIe link.", Figure.PCIE_REPLAYS),
    ("gpu_remapped_rows", "Rows that were remapped for uncorrectable errors.", Figure.REMAPPED_ROWS),
)
_OF_PORTS = (
    ("infiniband_flaps_total", "How often the port has gone down.", Figure.PORT_FLAPS),
    ("infiniband_symbol_errors_total", "The port's symbol errors.", Figure.PORT_SYMBOL_ERRORS),
)


def _states(status: Status) -> Samples:
    for device in status["devices"]:
        for state in get_args(DeviceState):
            labels = {"pci": device["pci"], "uuid": device["uuid"] or "", "state": state}
            yield labels, int(state == device["state"])


def _failed_checks(results: Sequence[Result]) -> Samples:
    """The self-test and a passive check may each have a result under one name. Either can fail it."""
    failed: dict[tuple[str, str], bool] = {}
    for result in results:
        if result.status != "SKIPPED":
            key = (result.name, result.pci or "")
            failed[key] = failed.get(key, False) or result.status == "ERROR"
    return [({"check": name, "pci": pci}, int(has_failed)) for (name, pci), has_failed in failed.items()]


def _port_labels(name: str) -> dict[str, str]:
    adapter, _, port = name.rpartition(" port ")
    return {"adapter": adapter, "port": port}


def _values(subjects: Sequence[tuple[dict[str, str], Tracks]], figure: Figure) -> Samples:
    for labels, tracks in subjects:
        if (value := tracks[figure].value) is not None:
            yield labels, value


def families(
    status: Status, results: Sequence[Result], history: History
) -> Iterator[tuple[str, str, Samples]]:
    """Each metric's name, meaning and samples."""
    yield "gpu_state", "1 for each GPU's state.", _states(status)
    yield (
        "fitness_check_failed",
        "1 for a fitness check that fails, and 0 if it passes.",
        _failed_checks(results),
    )
    answering = {device["pci"] for device in status["devices"] if device["state"] != "lost"}
    gpus = [({"pci": address}, tracks) for address, tracks in history.gpus.items() if address in answering]
    for name, meaning, figure in _OF_GPUS:
        yield name, meaning, _values(gpus, figure)
    ports = [(_port_labels(name), tracks) for name, tracks in history.ports.items()]
    active = [(labels, int(port[Figure.PORT_STATE].value == PORT_ACTIVE)) for labels, port in ports]
    yield "infiniband_active", "1 for an InfiniBand port that is active.", active
    for name, meaning, figure in _OF_PORTS:
        yield name, meaning, _values(ports, figure)
