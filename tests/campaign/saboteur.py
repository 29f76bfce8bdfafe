"""Runs in a guest in place of `nodeagent`: logs each change to the host, and dies at the one that is named.

A point is what the change is, and how many times it has come: `rename /etc/x #2`. The agent dies just before
it. With ` during`, it dies while that program or systemd job runs.
"""

import os
import re
import signal
import sys
import threading

from nodeagent.cli import main
from nodeagent.system.units.bus import Bus

POINTS, TARGET = "/run/campaign/points", "/run/campaign/target"
READS = re.compile(
    r"dpkg-query|apt-cache|apt-config|apt-get .*--simulate|dpkg-deb|modinfo|containerd |journalctl"
    r"|child survey|cuda_child|systemd-sysext --help|nv-fabricmanager --version"
)
ASKS = re.compile("Get|List|Subscribe")
turn = threading.RLock()


def die():
    os.truncate(TARGET, 0)
    os.kill(os.getpid(), signal.SIGKILL)


def reached(change, lasts=False):
    """Returns whether the agent is to die during the change."""
    with turn, open(POINTS, "a+") as log, open(TARGET) as target:
        log.seek(0)
        count = sum(line.startswith(f"{change} #") and "during" not in line for line in log)
        if count and "/run/nodeagent/" in change:
            return False  # The status and the metrics are rewritten a varying number of times.
        point, wanted = f"{change} #{count + 1}", target.read()
        print(*[point, f"{point} during"][: 1 + lasts], sep="\n", file=log, flush=True)
        if wanted == point:
            die()
        return wanted == f"{point} during"


def audit(event, arguments):
    if event == "os.rename":
        reached(f"rename {os.fsdecode(arguments[1])}")
    elif event == "os.symlink":  # By its target, since a name in /dev/char differs from load to load.
        reached(f"link to {os.fsdecode(arguments[0])}")
    elif event in ("os.remove", "os.rmdir", "shutil.rmtree") and os.path.lexists(arguments[0]):
        reached(f"remove {os.fsdecode(arguments[0])}")
    elif event == "http.client.send" and (sent := re.match(rb"(PATCH|POST|DELETE) [^ ?]+", arguments[1])):
        reached(sent[0].decode())
    elif event == "subprocess.Popen":
        command = re.sub(r"^\S+ -I -m nodeagent[\w.]*\.", "", " ".join(arguments[1]))
        if not READS.match(command) and reached(f"run {command.partition(' {')[0][:40]}", lasts=True):
            threading.Timer(0.3 if "partition" in command else 0.02, die).start()


def call(bus, method, signature="", *values, _real=Bus.call, **options):
    job = method in ("StartUnit", "RestartUnit", "StopUnit", "StartTransientUnit")
    doomed = not ASKS.match(method) and reached(" ".join(map(str, (method, *values[:1]))), lasts=job)
    try:
        return _real(bus, method, signature, *values, **options)
    finally:
        if doomed:
            die()


os.makedirs(os.path.dirname(TARGET), exist_ok=True)
open(TARGET, "a").close()
Bus.call = call
sys.addaudithook(audit)
sys.exit(main())
