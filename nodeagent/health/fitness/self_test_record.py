"""The self-test's standing verdicts on each GPU, which count for one load of the driver."""

from msgspec import Struct

from nodeagent.health.selftest.rules import Verdict
from nodeagent.model import paths
from nodeagent.model.fitness import Result
from nodeagent.system import kernel
from nodeagent.system.stored import store


class _Record(Struct, frozen=True, rename="camel"):
    version: int = 1
    load: str = ""
    verdicts: tuple[Verdict, ...] = ()


def verdicts() -> tuple[Verdict, ...]:
    record = store.read(paths.SELF_TEST, _Record)
    is_current = record and kernel.has_loaded("nvidia") and record.load == kernel.load_id("nvidia")
    return record.verdicts if record and is_current else ()


def load() -> tuple[Result, ...]:
    return tuple(verdict.result for verdict in verdicts())


def save(standing: tuple[Verdict, ...]) -> None:
    store.save(paths.SELF_TEST, _Record(load=kernel.load_id("nvidia"), verdicts=standing))
