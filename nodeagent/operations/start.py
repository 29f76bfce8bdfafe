"""Installs a configuration, and hands it to the daemon."""

import os
import signal
import time

from nodeagent.engine.retry import retried
from nodeagent.kube import kubelet
from nodeagent.model import paths
from nodeagent.model.errors import Cause, Failure
from nodeagent.operations import install
from nodeagent.operations.upgrade import judging
from nodeagent.system import configfiles, files, locks
from nodeagent.system.units import systemd


def hand_over(loaded: configfiles.Loaded) -> float:
    """Returns a moment after which the daemon checks everything under this configuration."""
    if (lock := locks.take(paths.START_LOCK)) is None:
        raise Failure(
            Cause.WAIT_TIMED_OUT, "another `nodeagent start` is installing its configuration", transient=True
        )
    try:
        systemd.unit(paths.SERVICE)  # Where systemd does not answer, nothing is written.
        if loaded.text is not None:
            files.write(paths.CONFIG, loaded.text, 0o600)
        if loaded.cse_text:
            files.write(paths.CSE_CONFIG, loaded.cse_text)
        judging.try_again(loaded.config)
        install.catalog()
        changed = install.units(gate=loaded.config.kubelet.gate)
        since, unit = time.monotonic(), systemd.unit(paths.SERVICE)
        if unit.active and not changed:
            systemd.signal(paths.SERVICE, signal.SIGHUP)
        else:
            systemd.start(paths.SERVICE, Cause.UNIT_START_FAILED, restart=unit.running)
        return since
    finally:
        os.close(lock)


def kubelet_runs() -> bool:
    return bool(kubelet.find()) or retried(lambda: systemd.unit(kubelet.unit_name()).active, 15)
