"""Runs the passive checks for a command."""

import time

from nodeagent.config.schema import Config
from nodeagent.health.fitness import recorder, results
from nodeagent.health.fitness.standard import standard_of
from nodeagent.health.snapshot import Snapshot
from nodeagent.model.fitness import Result
from nodeagent.nvidia.nvml.probe import Nvml

_POLL_SECONDS = 5
_NVML_SECONDS = 60


def run_checks(config: Config, sku: str | None, nvml: Nvml) -> list[Result]:
    """The checks' results. A state that counts only if it lasts is watched until it has, or has ended.

    Raises the driver's Failure if NVML does not answer.
    """
    standard = standard_of(config, sku)
    deadline = time.monotonic() + config.fitness.thresholds.lasting_seconds
    history = recorder.stored()
    while True:
        is_last_look = time.monotonic() >= deadline
        survey = nvml.survey(_NVML_SECONDS)
        history = recorder.with_fresh_look(history, survey)
        snapshot = Snapshot(
            settings=config.health, survey=survey, ignored=nvml.ignored, standard=standard, history=history
        )
        found = results.of(snapshot)
        if is_last_look or not any(result.is_unconfirmed for result in found):
            return found
        time.sleep(_POLL_SECONDS)
