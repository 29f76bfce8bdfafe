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
from nodeagent.nvidia.persistence import PERSISTENCED
from nodeagent.operations.doctor.observations import Probes
from nodeagent.operations.parallel import together
from nodeagent.system import files
from nodeagent.system.units import systemd
from nodeagent.system.units.bus import Denied
from nodeagent.system.units.machines import HOST

_UNITS, _LISTED, _RUNTIME = "the units", "kubelet's list of GPUs", "the container runtime"


def _down(units: Iterable[str]) -> dict[str, str]:
    running, down = kubelet.find(), dict[str, str]()
    if os.geteuid() and flex.running():
        raise Failure(Cause.NOT_ROOT, "only root may look into Flex Node's machine")
    for name in units:
        if name == kubelet.UNIT and not os.geteuid():  # Only root may connect to its socket.
            down |= {} if running else {name: "nothing accepts connections on its device plugin socket"}
            continue
        unit = kubelet.unit_name() if name == kubelet.UNIT else name
        places = {HOST, running.machine} if running else {HOST}
        found = max((systemd.unit(place.unit(unit)) for place in places), key=lambda u: (u.active, u.exists))
        if not found.active and (found.exists or name != PERSISTENCED):
            down[name] = systemd.exit_summary(found.name) if found.crashed else f"{name} is not running"
    return down


def _listed() -> set[str] | None:
    """None where there is no kubelet, which the units tell of."""
    running = kubelet.find()
    return running.allocatable() if running else None


def _ask_gpus(seconds: float, ignored: frozenset[str], try_cuda: bool) -> Probes:
    """Each question has `seconds`, so that the second look at a lost GPU is never cut short."""
    library = nvml.Nvml()
    library.ignore(ignored)
    try:
        survey = library.survey(seconds)
    except (Failure, OSError) as error:
        needs_root = os.geteuid() and isinstance(error, nvml.ProbeBroken)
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
    needs_root = os.geteuid() and (result.cause in refusals or isinstance(result, Denied))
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
    """`counts` says whether a device plugin is to list the GPUs.

    `judge_runtime` raises what it finds. Each of the `checks`, by its subject, returns or raises that.
    """
    jobs: dict[str, Callable[[], Any]] = {_UNITS: lambda: _down(units), **checks}
    if counts and not os.geteuid():
        jobs[_LISTED] = _listed
    if facts.driver.loaded and not os.geteuid():
        jobs[_RUNTIME] = judge_runtime
    with ThreadPoolExecutor(1) as pool:
        others = pool.submit(together, jobs | {"version": nvml.fabric_manager_version}, seconds)
        of_gpus = _ask_gpus(seconds, ignored, try_cuda) if facts.driver.loaded else Probes()
        results = others.result()
    found = {name: result for name, result in results.items() if not isinstance(result, Failure)}
    failures = {name: failure for name in jobs if (failure := _failure_of(name, results, seconds))}
    runtime = failures.pop(_RUNTIME, None)
    verdicts = {runtime.severity: runtime.document()} if runtime else {}
    survey, listed = of_gpus.survey, found.get(_LISTED)
    return replace(
        of_gpus,
        driver=facts.driver,
        fabric_manager=found.get("version"),
        down=found.get(_UNITS, {}),
        units_unknown=_UNITS not in found,
        listed=survey.whole(listed) if survey and listed is not None else None,
        runtime_error=verdicts.get("error"),
        runtime_warning=verdicts.get("warning"),
        check_errors=tuple(failure.document() for failure in failures.values()),
        remembered_gpus=facts.remembered_gpus,
    )


def packaged_fabric_manager(root: Path) -> str | None:
    """For a copy of a host's files, whose programs cannot be run."""
    pattern = r"^Package: nvidia-fabricmanager\S*\nStatus: \S+ ok installed\n(?:.+\n)*?Version: ([0-9.]+)"
    found = re.search(pattern, files.read(files.inside(root, "var/lib/dpkg/status")) or "", re.M)
    return found[1] if found else None
