"""The device plugin's configuration file, which says how it names and shares the GPUs."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

from nodeagent.config.schema import TimeSlicing
from nodeagent.engine.memory import Memory
from nodeagent.kube.kubelet import Kubelet
from nodeagent.model import paths
from nodeagent.model.gpus import Survey
from nodeagent.system import files

Strategy = Literal["none", "single", "mixed"]
StrategyChoice = Callable[[Survey], Strategy]

FILE = paths.STATE.parent / "device-plugin.json"


def document(strategy: Strategy, slicing: TimeSlicing, survey: Survey) -> dict[str, Any]:
    """The plugin's configuration, less its version."""
    document: dict[str, Any] = {}
    if strategy != "none":
        document["flags"] = {"migStrategy": strategy}
    if slicing.replicas > 1:
        names = ["gpu"]
        if strategy == "mixed":
            names += sorted({f"mig-{each.label}" for gpu in survey.gpus for each in gpu.slices})
        resources = [{"name": f"nvidia.com/{name}", "replicas": slicing.replicas} for name in names]
        document["sharing"] = {
            "timeSlicing": {
                "renameByDefault": slicing.rename_by_default,
                "failRequestsGreaterThanOne": slicing.fail_requests_greater_than_one,
                "resources": resources,
            }
        }
    return document


def in_force(running: Kubelet) -> tuple[Strategy, TimeSlicing]:
    """The strategy and the time-slicing in the plugin's file, or the defaults if it is absent or damaged."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        document = json.loads(files.read(running.machine.file(FILE)) or "{}")
        slicing = TimeSlicing()
        if shared := document.get("sharing", {}).get("timeSlicing"):
            slicing = TimeSlicing(
                replicas=shared["resources"][0]["replicas"],
                rename_by_default=shared["renameByDefault"],
                fail_requests_greater_than_one=shared["failRequestsGreaterThanOne"],
            )
        return document.get("flags", {}).get("migStrategy", "none"), slicing
    return "none", TimeSlicing()


def usual_strategy(survey: Survey) -> Strategy:
    """How the plugin is to name the slices that are there. Under `single` it exits unless all are alike."""
    if not any(gpu.mig for gpu in survey.gpus):
        return "none"
    kinds = {each.profile for gpu in survey.gpus for each in gpu.slices}
    return "single" if len(kinds) == 1 and all(gpu.slices for gpu in survey.gpus) else "mixed"


class Served(Memory):
    """The time-slicing that the plugin serves, which may lag behind the configuration."""

    def __init__(self) -> None:
        self.time_slicing: TimeSlicing | None = None
