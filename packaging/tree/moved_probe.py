"""Answers the probes of an earlier release's daemon, under the module names that it knows.

That daemon runs on from the moment this package is unpacked until it is restarted. It starts each probe
as a new process, and would report a working node as failed if the module were gone.
"""

import runpy
from pathlib import Path

MOVED = {
    "nvml_child": "nodeagent.nvidia.nvml.child",
    "nvml_watch_child": "nodeagent.nvidia.nvml.watch_child",
    "cuda_child": "nodeagent.nvidia.nvml.cuda_child",
}

if __name__ == "__main__":
    runpy.run_module(MOVED[Path(__file__).stem], run_name="__main__")
