"""Imported at the start of the bundled Python in a guest. Processes get killed there, so it saves often."""

import _thread
import atexit
import os
import sys
import time
from contextlib import suppress

SAVE_SECONDS = 1


def record() -> None:
    import sqlite3

    import coverage

    recorder = coverage.Coverage(
        data_file="/var/log/lab/coverage/data",
        data_suffix=True,
        branch=True,
        config_file=False,
        include=["*/site-packages/nodeagent/*"],
    )
    recorder.set_option("run:disable_warnings", ["no-data-collected"])
    saving = _thread.allocate_lock()

    def save() -> None:
        # Some scenarios make /var read-only.
        with suppress(OSError, sqlite3.Error, coverage.CoverageException):
            recorder.save()

    def keep_saving() -> None:
        while True:
            time.sleep(SAVE_SECONDS)
            with saving:
                save()

    def save_for_the_last_time() -> None:
        # The lock is never released: a thread that saves while Python shuts down can crash the process.
        saving.acquire()
        save()

    def save_and_exit(status: int, leave=os._exit) -> None:
        with saving:
            save()
        leave(status)

    os._exit = save_and_exit
    recorder.start()
    # Registered last, so that it runs before coverage's own handler closes the database under the thread.
    atexit.register(save_for_the_last_time)
    _thread.start_new_thread(keep_saving, ())


# The scenarios poll with this command. Recording each poll would double their time.
if sys.orig_argv[-3:] != ["status", "-o", "json"]:
    record()
