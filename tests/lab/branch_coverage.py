"""Branch coverage of the agent inside guests, for `make coverage`."""

import os
import shutil
import sqlite3
import subprocess
import time
from contextlib import closing
from pathlib import Path

from .guest import Guest
from .layers import CHECKOUT, LAB, layer

DATA = "var/log/lab/coverage"
SAVE_SECONDS = 1  # As in recipes/record_coverage.py.


def wanted() -> bool:
    return "NODEAGENT_LAB_COVERAGE" in os.environ


def recorder() -> Path:
    """A layer that makes every process of the bundled Python record its branches."""
    bundled = CHECKOUT / "build/runtime/python"
    [library] = bundled.glob("lib/*/site-packages")
    requirements = CHECKOUT / "requirements/coverage.txt"
    hook = LAB / "recipes/record_coverage.py"

    def build(out: Path) -> None:
        site = out / "usr/lib/nodeagent" / library.relative_to(bundled)
        version = library.parent.name.removeprefix("python")
        pip = [CHECKOUT / ".venv/bin/pip", "install", "--quiet", "--only-binary=:all:", "--no-compile"]
        subprocess.run([*pip, "--python-version", version, "--target", site, "-r", requirements], check=True)
        shutil.copy(hook, site)
        (site / "record_coverage.pth").write_text("import record_coverage\n")
        subprocess.run([bundled / "bin/python3", "-IB", "-m", "compileall", "-q", site], check=True)
        (out / DATA).mkdir(parents=True)
        subprocess.run(["chmod", "-R", "go+rX", out], check=True)
        (out / DATA).chmod(0o1777)

    return layer("coverage", [requirements, hook], build)


def collect(guest: Guest) -> None:
    """End the guest, and keep what its processes have recorded."""
    if guest.running():
        time.sleep(SAVE_SECONDS)
    guest.kill()
    for file in (guest.dir / "disk" / DATA).glob("data.*"):
        if _whole(file):
            shutil.copy(file, os.environ["NODEAGENT_LAB_COVERAGE"])


def _whole(file: Path) -> bool:
    """A process that is killed while it saves leaves a torn database."""
    try:
        with closing(sqlite3.connect(file)) as database:
            return database.execute("select count(*) from arc").fetchone() != (0,)
    except sqlite3.Error:
        return False
