"""The status in Prometheus's text format, for node_exporter's textfile collector."""

import os
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args

from nodeagent import __version__
from nodeagent.config.schema import Config
from nodeagent.model import paths
from nodeagent.model.errors import Failure
from nodeagent.model.status import State, Status
from nodeagent.nvidia.kernel.xids import Event, action_of
from nodeagent.system import files

# Those of the Prometheus project's own unit, and of Debian's package.
_COLLECTORS = ("/var/lib/node_exporter/textfile_collector", "/var/lib/prometheus/node-exporter")
Samples = Iterable[tuple[Mapping[str, object], float]]


@dataclass(frozen=True)
class Counts:
    """What the metrics have beside the status."""

    repairs: Mapping[str, int] = field(default_factory=dict)  # By step.
    xids: Mapping[Event, int] = field(default_factory=dict)
    warnings: Mapping[str, Failure] = field(default_factory=dict)  # By step.


def _family(name: str, meaning: str, samples: Samples) -> str:
    lines = [
        f"# HELP nodeagent_{name} {meaning}",
        f"# TYPE nodeagent_{name} {'counter' if name.endswith('_total') else 'gauge'}",
    ]
    for labels, value in samples:
        escaped = {
            k: str(v).replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n") for k, v in labels.items()
        }
        pairs = ",".join(f'{key}="{text}"' for key, text in escaped.items())
        lines.append(f"nodeagent_{name}{f'{{{pairs}}}' if pairs else ''} {value}")
    return "\n".join(lines) + "\n"


def render(config: Config, status: Status, counts: Counts) -> str:
    about = {key: status["versions"][key] for key in ("driver", "kernel", "containerd")}
    about |= {"version": __version__, "sku": status["sku"], "allocator": status["allocator"]}
    errors = []
    if (error := status["error"]) and status["state"] != "stopped":
        step = next((each["id"] for each in status["steps"] if each["error"] == error), "plan")
        errors = [({"code": error["code"], "name": error["name"], "step": step}, 1)]
    warnings = [
        ({"code": failure.cause.code, "name": failure.cause.label, "step": step}, 1)
        for step, failure in counts.warnings.items()
    ]
    is_pending = status["pendingChange"] is not None and status["state"] != "stopped"
    xids: Counter[tuple[object, ...]] = Counter()
    for event, count in counts.xids.items():
        xids[event.pci or "", event.kind, event.number, action_of(event, config.health)] += count
    families: list[tuple[str, str, Samples]] = [
        ("info", "The versions in use.", [({key: value or "" for key, value in about.items()}, 1)]),
        (
            "state",
            "1 for the node's state.",
            [({"state": s}, int(s == status["state"])) for s in get_args(State)],
        ),
        ("error", "The error that stands.", errors),
        ("warning", "The warnings that stand.", warnings),
        (
            "change_pending",
            "1 while a change is not in force on a node that serves.",
            [({}, int(is_pending))],
        ),
        (
            "gpus",
            "Whole GPUs, as each source counts them.",
            [({"source": k}, n) for k, n in status["gpus"].items() if n is not None],
        ),
        (
            "step_duration_seconds",
            "How long each step last took.",
            [({"step": s["id"]}, s["seconds"]) for s in status["steps"]],
        ),
        (
            "repairs_total",
            "Repairs since the agent started.",
            [({"step": k}, n) for k, n in counts.repairs.items()],
        ),
        (
            "xids_total",
            "Xids and SXids in this boot's kernel log.",
            [
                (dict(zip(("pci", "kind", "number", "action"), key, strict=True)), n)
                for key, n in xids.items()
            ],
        ),
        ("last_update_timestamp_seconds", "When this file was written.", [({}, int(time.time()))]),
    ]
    return "".join(_family(*family) for family in families)


def file_for(config: Config) -> Path:
    found = next(filter(os.path.isdir, _COLLECTORS), paths.STATUS.parent)
    return Path(config.metrics.directory or found, "nodeagent.prom")


def publish(config: Config, status: Status, counts: Counts) -> None:
    """Raises OSError, and then leaves no older figures behind if it can help it."""
    path = file_for(config)
    try:
        files.write(path, render(config, status, counts))
    except OSError:
        with suppress(OSError):
            if not path.is_symlink():
                files.remove_file(path)
        raise
