"""The results of the last self-test of each GPU, which count for one load of the driver."""

from pathlib import Path

from msgspec import Struct

from nodeagent.model import paths
from nodeagent.model.fitness import Result
from nodeagent.system import kernel
from nodeagent.system.stored import store


class _Record(Struct, frozen=True, rename="camel"):
    version: int = 1
    load: str = ""
    results: tuple[Result, ...] = ()


def load(path: Path = paths.SELF_TEST) -> tuple[Result, ...]:
    record = store.read(path, _Record)
    is_current = record and kernel.has_loaded("nvidia") and record.load == kernel.load_id("nvidia")
    return record.results if record and is_current else ()


def save(results: tuple[Result, ...], path: Path = paths.SELF_TEST) -> None:
    store.save(path, _Record(load=kernel.load_id("nvidia"), results=results))
