"""Looks at the live machine for `doctor` and `bundle`: all at once, and within a time limit."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from nodeagent.kube import kubelet
from nodeagent.kube.distributions import flex
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.facts import Facts
from nodeagent.nvidia.nvml import probe as nvml
from nodeagent.nvidia.nvml.failures import ProbeBroken, fabric_manager_version
from nodeagent.nvidia.persistence import PERSISTENCED
from nodeagent.operations.doctor.observations import Probes
from nodeagent.operations.parallel import run_all
from nodeagent.system import files
from nodeagent.system.units import systemd
from nodeagent.system.units.bus import Denied
from nodeagent.system.units.machines import HOST

# The names of the jobs. The message about a job that is overdue quotes its name.
_UNITS = "the units"
_LISTED = "kubelet's list of GPUs"
_RUNTIME = "the container runtime"
_FABRIC_MANAGER_VERSION = "version"


def _is_root() -> bool:
    return os.geteuid() == 0


def _down(units: Iterable[str]) -> dict[str, str]:
    """Each of the units that does not run, with how it ended."""
    running = kubelet.find()
    if not _is_root() and flex.running():
        raise Failure(Cause.NOT_ROOT, "only root may look into Flex Node's machine")
    down = {}
    for name in units:
        if name == kubelet.UNIT and _is_root():  # Only root may connect to kubelet's socket.
            if not running:
                down[name] = "nothing accepts connections on its device plugin socket"
            continue
        unit = kubelet.unit_name() if name == kubelet.UNIT else name
        places = {HOST, running.machine} if running else {HOST}
        candidates = [systemd.unit(place.unit(unit)) for place in places]
        found = max(candidates, key=lambda each: (each.active, each.exists))
        is_optional_and_absent = name == PERSISTENCED and not found.exists
        if not found.active and not is_optional_and_absent:
            down[name] = systemd.exit_summary(found.name) if found.crashed else f"{name} is not running"
    return down


def _listed() -> set[str] | None:
    """The devices that kubelet offers. None where there is no kubelet, which `_down` reports."""
    running = kubelet.find()
    return running.allocatable() if running else None


def _ask_gpus(seconds: float, ignored: frozenset[str], try_cuda: bool) -> Probes:
    """Asks NVML, then CUDA. Each has `seconds`, so that the second look at a lost GPU is not cut short."""
    library = nvml.Nvml()
    library.ignore(ignored)
    try:
        survey = library.survey(seconds)
    except (Failure, OSError) as error:
        needs_root = not _is_root() and isinstance(error, ProbeBroken)
        return Probes(nvml_error=None if needs_root else Failure.of(error).document())
    if not try_cuda or survey.lost:
        return Probes(survey=survey)
    try:
        code, words = library.cuda(seconds)
        failure = Failure(Cause.CUDA_INIT_FAILED, words) if code else None
    except (Failure, OSError) as error:
        failure = Failure.of(error)
    return Probes(survey=survey, cuda_error=failure.document() if failure else None)


def _failure_of(name: str, results: Mapping[str, Any], seconds: float) -> Failure | None:
    """Why a job has no result, unless that is only for want of root."""
    if name not in results:
        return Failure(Cause.CHECK_OVERDUE, f"the check of {name} has not ended after {seconds:g} s")
    result = results[name]
    if not isinstance(result, Failure):
        return None
    refusals = (Cause.NOT_ROOT, Cause.FILE_ACCESS_FAILED)
    needs_root = not _is_root() and (result.cause in refusals or isinstance(result, Denied))
    return None if needs_root else result


def probe(
    facts: Facts,
    units: Iterable[str],
    counts: bool,
    judge_runtime: Callable[[], object],
    seconds: float,
    ignored: frozenset[str],
    *,
    checks: Mapping[str, Callable[[], Failure | None]],
    try_cuda: bool,
) -> Probes:
    """Asks the GPUs, the units, kubelet and the container runtime at once, within `seconds`.

    `counts` says whether a device plugin is to list the GPUs. `judge_runtime` raises the failure that it
    finds. `checks` holds further checks by their subject, and each returns or raises its failure.
    """
    jobs: dict[str, Callable[[], Any]] = {_UNITS: lambda: _down(units), **checks}
    if counts and _is_root():
        jobs[_LISTED] = _listed
    if facts.driver.loaded and _is_root():
        jobs[_RUNTIME] = judge_runtime
    # The version is kept out of `jobs`, because a failure to learn it is no finding.
    all_jobs = jobs | {_FABRIC_MANAGER_VERSION: fabric_manager_version}
    with ThreadPoolExecutor(1) as pool:
        others = pool.submit(run_all, all_jobs, seconds)
        of_gpus = _ask_gpus(seconds, ignored, try_cuda) if facts.driver.loaded else Probes()
        results = others.result()

    found = {name: result for name, result in results.items() if not isinstance(result, Failure)}
    failures = {}
    for name in jobs:
        if failure := _failure_of(name, results, seconds):
            failures[name] = failure
    runtime = failures.pop(_RUNTIME, None)
    survey = of_gpus.survey
    listed = found.get(_LISTED)
    return replace(
        of_gpus,
        driver=facts.driver,
        fabric_manager=found.get(_FABRIC_MANAGER_VERSION),
        down=found.get(_UNITS, {}),
        units_unknown=_UNITS not in found,
        listed=survey.whole(listed) if survey and listed is not None else None,
        runtime_error=runtime.document() if runtime and runtime.severity == "error" else None,
        runtime_warning=runtime.document() if runtime and runtime.severity == "warning" else None,
        check_errors=tuple(failure.document() for failure in failures.values()),
        remembered_gpus=facts.remembered_gpus,
    )


def packaged_fabric_manager(root: Path) -> str | None:
    """The fabric manager's version by dpkg's records, for a copy of a host whose programs cannot be run."""
    pattern = r"^Package: nvidia-fabricmanager\S*\nStatus: \S+ ok installed\n(?:.+\n)*?Version: ([0-9.]+)"
    found = re.search(pattern, files.read(files.inside(root, "var/lib/dpkg/status")) or "", re.M)
    return found[1] if found else None
