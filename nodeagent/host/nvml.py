"""Asks NVML and CUDA through a child process that can be killed."""

import json
import re
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from nodeagent.errors import Cause, Failure
from nodeagent.host import programs
from nodeagent.host.driverfiles import find_driver
from nodeagent.log import log

_TIMEOUT, _CORRUPT_INFOROM, _MISMATCH, _NOT_READY = 10, 14, 18, 27
_FRESH_SECONDS = 0.4
_SLOW_SECONDS = 10


@dataclass(frozen=True)
class Gpu:
    address: str
    minor: int
    persistent: bool
    mig: bool
    fabric_state: int  # 0 not supported, 1 not started, 2 in progress, 3 completed
    fabric_status: int
    licensed: bool = True


@dataclass(frozen=True)
class Survey:
    version: str
    gpus: tuple[Gpu, ...]


def _mismatch() -> str:
    driver = find_driver()
    fabric_manager = re.findall(
        r"[0-9]+\.[0-9.]+", programs.run("nv-fabricmanager", "--version", seconds=5).output
    )
    futile = driver.on_disk and driver.on_disk.version != driver.library
    return f"{driver} · fabric manager {(fabric_manager or ['none'])[0]}" + "; a reboot will not help" * bool(
        futile
    )


class Nvml:
    """One child at a time: probes that pile up on a slow or sick GPU only make it worse."""

    def __init__(self) -> None:
        self._turn = threading.RLock()
        self._child: subprocess.Popen[str] | None = None
        self._latest: tuple[float, Survey] | None = None

    def survey(self, seconds: float, *, persist: bool = False) -> Survey:
        """With `persist`, turns persistence mode on first. Steps that ask together share one answer."""
        with self._turn:
            if self._latest and not persist and time.monotonic() - self._latest[0] < _FRESH_SECONDS:
                return self._latest[1]
            answer = self._ask("persist" if persist else "survey", seconds, Cause.NVML_FAILED)
            code = answer.get("error")
            if code == _MISMATCH:
                raise Failure(Cause.DRIVER_MISMATCH, _mismatch())
            if code is not None:
                cause = Cause.CORRUPT_INFOROM if code == _CORRUPT_INFOROM else Cause.NVML_FAILED
                raise Failure(cause, answer["text"], transient=code in (_TIMEOUT, _NOT_READY))
            survey = Survey(answer["version"], tuple(Gpu(**gpu) for gpu in answer["gpus"]))
            self._latest = time.monotonic(), survey
            return survey

    def cuda(self, seconds: float) -> tuple[int, str]:
        """What cuInit returns, and that in words."""
        with self._turn:
            answer = self._ask("cuda", seconds, Cause.CUDA_INIT_FAILED)
        return answer["error"], answer["text"]

    def forget(self) -> None:
        self._latest = None

    def _ask(self, question: str, seconds: float, cause: Cause) -> dict[str, Any]:
        if self._child and self._child.poll() is None:
            raise Failure(Cause.NVML_HUNG, f"an earlier probe (pid {self._child.pid}) is stuck in the driver")
        began = time.monotonic()
        self._child = child = subprocess.Popen(
            [sys.executable, "-I", "-m", "nodeagent.host.nvml_child", question],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={"PATH": programs.PATH},
            text=True,
            errors="replace",
        )
        try:
            output, errors = child.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            child.kill()
            with suppress(subprocess.TimeoutExpired):
                child.communicate(timeout=2)
            hung = Cause.NVML_HUNG if cause is Cause.NVML_FAILED else cause
            raise Failure(hung, f"the probe gave no answer in {seconds:g} s and was killed") from None
        if (took := time.monotonic() - began) > _SLOW_SECONDS:
            log.warning(f"the driver is slow, but answers: it took {took:.0f} s")
        try:
            return dict(json.loads(output.splitlines()[-1]))
        except (ValueError, IndexError):
            why = f"the probe ended with status {child.returncode}: {programs.last_lines(errors, 1)}"
            raise Failure(cause, why) from None
