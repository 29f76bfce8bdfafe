"""Runs the self-test's jobs, and prints one JSON line for each.

Each job has a process of its own, because CUDA's grave errors spoil a whole process, and would be blamed on
the other GPUs too. They are forked before libcuda is loaded, which costs less than starting Python for each.
This process leads their group, and kills it when its standard input ends: so they end with the agent.
"""

import json
import os
import signal
import sys
import threading
from typing import Any

from nodeagent.health.selftest import pattern
from nodeagent.health.selftest.libcuda import Cuda, CudaError, Reserved

Fields = dict[str, Any]


def _work(job: Fields) -> Fields:
    devices = job["devices"]
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(devices)
    if job["task"] in ("quick", "full"):
        return pattern.check(Cuda(), is_full=job["task"] == "full")
    from nodeagent.health.selftest import copies  # Importing NVML's bindings takes longer than `quick` does.

    if job["task"] == "host-copy":
        return copies.from_host(Cuda(), job["pci"], devices[0])
    return copies.to_peers(Cuda(), len(devices))


def _answer(job: Fields) -> Fields:
    try:
        return _work(job)
    except Reserved as why:
        return {"skipped": str(why)}
    except CudaError as error:
        return {"code": error.code, "trouble": str(error)}
    except Exception as error:
        return {"trouble": f"the test failed with {error!r:.300}"}


def _tell(number: int, answer: Fields) -> None:
    # One short write to a pipe is never mixed with another process's.
    os.write(sys.stdout.fileno(), f"\n{json.dumps({'job': number, **answer})}\n".encode())


def _start(number: int, job: Fields) -> int:
    if pid := os.fork():
        return pid
    try:
        _tell(number, _answer(job))
    finally:
        os._exit(0)  # The library's exit handlers can hang.


def _end_with_agent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.killpg(os.getpid(), signal.SIGKILL)


def main(jobs: list[Fields]) -> None:
    running = {_start(number, job): number for number, job in enumerate(jobs)}
    threading.Thread(target=_end_with_agent, daemon=True).start()
    while running:
        pid, status = os.wait()
        number = running.pop(pid)
        if status:
            _tell(number, {"trouble": f"the test crashed with status {os.waitstatus_to_exitcode(status)}"})


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
    os._exit(0)
