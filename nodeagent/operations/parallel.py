"""Runs several questions at once, within a time limit."""

import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from nodeagent.model.errors import Failure


def run_all(jobs: Mapping[str, Callable[[], Any]], seconds: float) -> dict[str, Any]:
    """Runs the jobs in parallel, and returns each one's result or Failure by its name.

    A job that is still running after `seconds` is left behind, and has no entry.
    """
    results: dict[str, Any] = {}

    def work(name: str) -> None:
        try:
            results[name] = jobs[name]()
        except Exception as error:
            results[name] = Failure.of(error)

    threads = [threading.Thread(target=work, args=(name,), daemon=True) for name in jobs]
    deadline = time.monotonic() + seconds
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    return dict(results)
