"""Installs packages with apt, in a job that outlives the agent."""

import re
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from nodeagent.errors import Cause, Failure
from nodeagent.host import aptsources, dpkg, jobs, locks, processes, programs
from nodeagent.host.aptsources import Repository
from nodeagent.log import note

JOB = "nodeagent-apt.service"
_LOCK = "/var/lib/dpkg/lock-frontend"
_ENVIRONMENT = (
    "DEBIAN_FRONTEND=noninteractive",
    # Package scripts may enable units, but not start, restart or reload: the agent does that, in order.
    "SYSTEMD_OFFLINE=1",
    # needrestart would restart kubelet and containerd after a library update.
    "NEEDRESTART_SUSPEND=1",
    "NEEDRESTART_MODE=l",
)
_KEEP_EDITS = ("--force-confdef", "--force-confold")
_one_at_a_time = threading.Lock()


@dataclass(frozen=True, kw_only=True)
class Patience:
    lock: int
    job: int


@dataclass(frozen=True)
class Transaction:
    added: frozenset[str]
    changed: frozenset[str]
    removed: frozenset[str]


def classify(output: str, otherwise: Cause) -> Failure:
    """Reads apt's and dpkg's own words for what went wrong."""
    lines = output.splitlines()

    def quote(pattern: str) -> str:
        found = dict.fromkeys(line.strip() for line in lines if re.search(pattern, line))
        return programs.last_lines("\n".join(list(found)[:3]))

    if why := quote(r"^(E|dpkg): .*(Could not get lock|Unable to acquire|lock (was locked|is locked))"):
        return Failure(Cause.PACKAGE_LOCK_HELD, why, transient=True)
    if why := quote(r"^[EW]: Failed to fetch"):
        lasting = re.search(r"\s40[0-7]\s|File not found|[Cc]ertificate", why)
        cause = otherwise if otherwise is Cause.PACKAGE_INDEX_FAILED else Cause.DOWNLOAD_FAILED
        return Failure(cause, why, transient=not lasting)
    why = quote(r"^Error!|^dpkg: error|subprocess returned|No space left|Depends:|Conflicts:") or quote(
        "^[EW]: "
    )
    return Failure(otherwise, why or programs.last_lines(output))


class Apt:
    def __init__(self, repository: Repository, patience: Patience) -> None:
        self._repository = repository
        self._patience = patience
        self._options = aptsources.options(repository)
        self._index_failure: Failure | None = None
        self._blocked_since: float | None = None
        self._reported = 0.0

    def update(self) -> None:
        """A source that is down fails nothing here. It is the error only if something is then missing."""
        aptsources.prepare(self._repository)
        note(f"reading the package index of {self._repository.url}")
        result = self._job([["apt-get", "update", "-q", "-oAPT::Update::Error-Mode=any", *self._options]])
        self._index_failure = None if result.ok else classify(result.errors, Cause.PACKAGE_INDEX_FAILED)

    def missing(self, cause: Cause, why: str) -> Failure:
        return self._index_failure or Failure(cause, why)

    def offered(self, names: Sequence[str], *, anywhere: bool = False) -> dict[str, list[str]]:
        """The versions that the repository has of each package, newest first."""
        versions: dict[str, list[str]] = {name: [] for name in names}
        for line in programs.run("apt-cache", "madison", *self._options, *names).output.splitlines():
            name, version, source = (part.strip() for part in [*line.split("|", 2), "", ""][:3])
            if (
                name in versions
                and source.endswith("Packages")
                and (anywhere or self._repository.place in source)
            ):
                versions[name].append(version)
        return versions

    def simulate(self, arguments: Sequence[str]) -> Transaction:
        result = programs.run(*self._install("--simulate", *arguments), seconds=120)
        if not result.ok:
            failure = classify(result.output + result.errors, Cause.PACKAGE_INSTALL_FAILED)
            raise (
                self._index_failure
                if self._index_failure and "not installable" in failure.message
                else failure
            )
        patterns = (r"^Inst ([^\s:]+)\S* \(", r"^Inst ([^\s:]+)\S* \[", r"^(?:Remv|Purg) ([^\s:]+)")
        return Transaction(*(frozenset(re.findall(pattern, result.output, re.M)) for pattern in patterns))

    def download(self, arguments: Sequence[str]) -> None:
        self._change([self._install("--download-only", *arguments)])

    def install(self, arguments: Sequence[str]) -> None:
        self._change([self._install(*arguments), ["apt-get", "clean", *self._options]])

    def hold(self, names: Sequence[str]) -> None:
        self._change([["apt-mark", "hold", *names]])

    def finish_interrupted(self) -> None:
        # The same files exist while another dpkg is at work, and that one holds the lock.
        if dpkg.was_interrupted() and locks.holder(_LOCK) is None:
            note("finishing an interrupted dpkg run")
            self._job([["dpkg", "--configure", "-a", *_KEEP_EDITS]])  # The install reports what stays broken.

    def _install(self, *arguments: str) -> list[str]:
        # apt waits for the lock itself. Waiting first and then starting it would be a race.
        settings = [f"-oDPkg::Lock::Timeout={self._patience.lock}", "-oDpkg::Use-Pty=0"]
        settings += [f"-oDpkg::Options::={option}" for option in _KEEP_EDITS]
        return ["apt-get", "install", "-qy", "--no-install-recommends", *settings, *self._options, *arguments]

    def _change(self, commands: list[list[str]]) -> None:
        if (result := self._job(commands)).ok:
            return
        failure = classify(result.errors, Cause.PACKAGE_INSTALL_FAILED)
        if failure.cause is Cause.PACKAGE_LOCK_HELD and self._blocked_since and (pid := locks.holder(_LOCK)):
            # apt has done the waiting already.
            why = f"{processes.describe(pid)} has held {_LOCK} for more than {self._patience.lock} s"
            raise Failure(Cause.PACKAGE_LOCK_HELD, why)
        raise failure

    def _job(self, commands: list[list[str]]) -> programs.Result:
        seconds = self._patience.job + (self._patience.lock if locks.holder(_LOCK) else 0)
        return jobs.run(JOB, commands, seconds, _ENVIRONMENT, self._watch_lock)

    def _watch_lock(self) -> None:
        pid, now = locks.holder(_LOCK), time.monotonic()
        if pid is None or processes.unit_of(pid) == JOB:
            self._blocked_since = None
        else:
            self._blocked_since = self._blocked_since or now
            if now - self._blocked_since >= 1 and now - self._reported >= 30:
                self._reported = now
                waited = now - self._blocked_since
                note(f"waiting for the package lock, held by {processes.describe(pid)} ({waited:.0f} s)")


@contextmanager
def session(repository: Repository, patience: Patience) -> Iterator[Apt]:
    with _one_at_a_time:
        jobs.adopt(JOB, patience.job)
        apt = Apt(repository, patience)
        apt.finish_interrupted()
        yield apt
