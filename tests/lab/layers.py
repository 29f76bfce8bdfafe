"""A cache of directories, each built once and named by a hash of its inputs."""

import fcntl
import hashlib
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

LAB = Path(__file__).resolve().parent
CHECKOUT = LAB.parent.parent
CACHE = Path(os.environ.get("NODEAGENT_LAB_CACHE", "/var/cache/nodeagent-lab")).resolve()
KEEP_SECONDS = 24 * 3600


class LabError(RuntimeError):
    pass


@contextmanager
def locked(name: str) -> Iterator[None]:
    CACHE.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(CACHE / f"{name}.lock", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def digest(inputs: list[Path | str]) -> str:
    """Strings count as themselves, and paths by the names, modes and content of their files."""
    total = hashlib.sha256()
    for item in inputs:
        if isinstance(item, str):
            total.update(item.encode() + b"\0")
            continue
        for path in [item, *sorted(item.rglob("*"))]:
            if path.is_file() and "__pycache__" not in path.parts:
                total.update(f"{path.relative_to(item)} {path.stat().st_mode & 0o100}\0".encode())
                total.update(path.read_bytes())
    return total.hexdigest()[:12]


def layer(name: str, inputs: list[Path | str], build: Callable[[Path], None]) -> Path:
    """The directory that `build` fills for these inputs. It appears whole or not at all."""
    done = CACHE / "layers" / f"{name}-{digest(inputs)}"
    if not done.exists():
        with locked(name):
            if not done.exists():
                _build(name, done, build)
    done.touch()
    return done


def _build(name: str, done: Path, build: Callable[[Path], None]) -> None:
    print(f"lab: building the {name} layer", file=sys.stderr, flush=True)
    for old in done.parent.glob(f"{name}-*"):
        if time.time() - old.stat().st_mtime > KEEP_SECONDS:
            shutil.rmtree(old)
    scratch = done.with_name(f"{name}.partial")
    shutil.rmtree(scratch, ignore_errors=True)
    (scratch / "out").mkdir(parents=True)
    try:
        (scratch / "out").chmod(0o755)
        build(scratch / "out")
        (scratch / "out").rename(done)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def isolated(*command: str | Path) -> None:
    """Run a build command so that its mounts and processes end with it, or with us."""
    unshare = ["unshare", "--mount", "--pid", "--mount-proc", "--kill-child"]
    with subprocess.Popen(
        [*unshare, *command],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        umask=0o022,
    ) as process:
        try:
            output, _ = process.communicate()
        except BaseException:
            process.send_signal(signal.SIGKILL)
            process.communicate()
            raise
    if process.returncode:
        raise LabError(f"building the lab failed with status {process.returncode}:\n{output[-4000:]}")
