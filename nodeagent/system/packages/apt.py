"""apt and dpkg."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from nodeagent.model import paths
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.log import note
from nodeagent.system import files, locks, programs
from nodeagent.system.packages.contract import (
    Manager,
    Origin,
    Package,
    Request,
    Transaction,
    cached,
    matching_lines,
    upstream,
)
from nodeagent.system.packages.repository import Repository, fetch_key

LOCK_FILE = "/var/lib/dpkg/lock-frontend"
_DPKGS_OWN_LOCK = "/var/lib/dpkg/lock"  # The only one that a dpkg has if it outlives its apt.
_JOURNAL = Path("/var/lib/dpkg/updates")
_KEEP_EDITS = ("--force-confdef", "--force-confold")
_CONFIGURE_PENDING = ["dpkg", "--configure", "-a", *_KEEP_EDITS]
# On Debian, libcuda1 and several other parts of the driver have "nvidia" only in their source's name.
_DRIVER_GLOBS = "*nvidia* src:*nvidia*:any libnvsdm* libxnvctrl*"
# The host's hooks would stamp the time of an update, and rebuild their databases from a rehearsal's index.
_NO_HOOKS = "".join(
    f"#clear APT::Update::{hook};\n" for hook in ("Pre-Invoke", "Post-Invoke", "Post-Invoke-Success")
)
_WHOLE = ("installed", "triggers-pending", "triggers-awaited")
_TORN = frozenset({"half-installed", "reinstreq"})


def classify(output: str, otherwise: Cause) -> Failure:
    """Reads apt's and dpkg's own words for what went wrong."""
    if why := matching_lines(
        output, r"^(E|dpkg): .*(Could not get lock|Unable to acquire|lock (was locked|is locked))"
    ):
        return Failure(Cause.PACKAGE_LOCK_HELD, why, transient=True)
    if why := matching_lines(output, "No space left|enough free space"):
        return Failure(Cause.DISK_FULL, why)
    if why := matching_lines(output, r"^[EW]: Failed to fetch"):
        lasting = re.search(r"\s40[0-7]\s|File not found|[Cc]ertificate", why)
        cause = otherwise if otherwise is Cause.PACKAGE_INDEX_FAILED else Cause.DOWNLOAD_FAILED
        return Failure(cause, why, transient=not lasting)
    why = matching_lines(output, r"^Error!|^dpkg: error|subprocess returned|Depends:|Conflicts:")
    why = why or matching_lines(output, "^[EW]: ")
    return Failure(otherwise, why or programs.last_lines(output))


def filter_sources(repository: Repository, name: str, text: str, offline: bool = False) -> str:
    """A sources file of the host, less the remote entries if offline, and less those for this repository.

    A second entry under another key would be apt's error "Conflicting values set for option Signed-By".
    """
    unwanted = rf"[:/@]{re.escape(repository.place)}/?(\s|$)"
    if offline:
        unwanted += r"|https?://|mirror\+"
    if name.endswith(".sources"):  # In the deb822 format, an entry is a paragraph.
        separator = "\n\n"
        entries = re.split(r"\n[ \t\r]*\n", text)
    else:
        separator = "\n"
        entries = text.split("\n")
    return separator.join(entry for entry in entries if not re.search(unwanted, entry))


def parse_exact_requirements(stanza: str) -> dict[str, str]:
    """The `NAME (= VERSION)` entries of a package's Depends field, other than those with alternatives."""
    field = re.search(r"^Depends:(.*(?:\n .*)*)", stanza, re.M)
    entries = field[1].split(",") if field else []
    matches = (re.fullmatch(r"([^\s:(|]+)(?::\w+)? ?\(= ?([^\s)]+)\)", entry.strip()) for entry in entries)
    return {match[1]: match[2] for match in matches if match}


def _host_sources() -> dict[Path, str]:
    parts = Path("/etc/apt/sources.list.d")
    candidates = (Path("/etc/apt/sources.list"), *(parts / name for name in files.listing(parts) or []))
    return {
        path: text
        for path in candidates
        if path.suffix in (".list", ".sources") and (text := files.read(path))
    }


def _abandoned_journal() -> list[Path]:
    """The changes that a dpkg which was cut off has not merged into its database."""
    entries = [_JOURNAL / name for name in files.listing(_JOURNAL) or [] if name.isdigit()]
    # The same files exist while a dpkg is at work.
    is_at_work = any(locks.holder(lock) is not None for lock in (LOCK_FILE, _DPKGS_OWN_LOCK))
    return [] if is_at_work else entries


def interrupted_packages() -> set[str]:
    """The packages of a dpkg run that was cut off, even those that it had installed by then."""
    stanzas = "\n".join(files.read(entry) or "" for entry in _abandoned_journal())
    return set(re.findall(r"^Package: (\S+)", stanzas, re.M))


def _index_failure(errors: str) -> Failure:
    """The failure of `apt-get update`, with the files to correct if two entries for one source disagree.

    apt then reads no source at all, and names the address but not the files.
    """
    failure = classify(errors, Cause.PACKAGE_INDEX_FAILED)
    if conflict := re.search(
        r"^E: Conflicting values set for option \S+ regarding source (\S+)", errors, re.M
    ):
        place = re.sub(r"^\w+://([^/]*@)?", "", conflict[1]).rstrip("/")
        if names := [str(path) for path, text in _host_sources().items() if place in text]:
            return Failure(failure.cause, f"{failure.message}; make its entries agree in {', '.join(names)}")
    return failure


@dataclass(frozen=True, kw_only=True)
class Apt(Manager):
    name = "apt"
    holds = True
    # needrestart would restart kubelet and containerd after a library update.
    environment = ("DEBIAN_FRONTEND=noninteractive", "NEEDRESTART_SUSPEND=1", "NEEDRESTART_MODE=l")

    def lock_file(self) -> str:
        return LOCK_FILE

    def headers(self, kernel: str) -> str:
        return f"linux-headers-{kernel}"

    def installed(self) -> dict[str, Package]:
        fields = "${Package} ${Version} ${source:Package} "
        fields += "${db:Status-Want} ${db:Status-Status} ${db:Status-Eflag}\n"
        result = programs.run("dpkg-query", "-Wf", fields)
        if not result.ok:
            raise Failure(Cause.PACKAGE_INSTALL_FAILED, result.why, transient=True)
        rows = [row for row in map(str.split, result.output.splitlines()) if len(row) == 6]
        return {
            name: Package(
                version,
                held=selection == "hold",
                whole=status in _WHOLE,
                half_unpacked=status in _TORN or flag in _TORN,
                source=source,
            )
            for name, version, source, selection, status, flag in rows
            if status not in ("not-installed", "config-files")
        }

    def owns(self, path: Path) -> bool:
        return programs.run("dpkg-query", "-S", f"*/{path.name}").ok

    def unheld(self, version: str | None) -> list[str]:
        return sorted(n for n, p in self.installed().items() if upstream(p.version) == version and not p.held)

    def held(self) -> set[str]:
        return {name for name, package in self.installed().items() if package.held}

    def hold(self, names: Sequence[str]) -> None:
        self._change(["apt-mark", "hold", *names])

    def release(self, names: Sequence[str]) -> None:
        if held := sorted(self.held().intersection(names)):
            self._change(["apt-mark", "unhold", *held])

    def finish_interrupted(self) -> None:
        if _abandoned_journal():
            note("finishing an interrupted dpkg run")
            self._run(_CONFIGURE_PENDING)  # The install reports what stays broken.

    def merge_journal(self) -> None:
        """Like `finish_interrupted`, but fails with dpkg's reason, as no install follows to give one."""
        if _abandoned_journal():
            self._change(_CONFIGURE_PENDING)

    def is_broken(self) -> bool:
        check = programs.run("apt-get", "check", "--simulate", *self._options())
        return "Unmet dependencies" in check.errors or any(
            each.half_unpacked for each in self.installed().values()
        )

    def discard(self, names: Sequence[str], *, force: bool = False) -> None:
        note(f"removing what is half installed: {', '.join(names)}")
        forced = "remove-reinstreq,depends,hold" if force else "remove-reinstreq"
        self._change(["dpkg", "--remove", f"--force-{forced}", *names])

    def update(self) -> Failure | None:
        repository = self.repository
        sources = {}
        if self.uses_repository:
            key = self.home / "key.gpg"
            files.write(key, fetch_key(repository))
            words = (f"deb [signed-by={key}]", repository.url, repository.suite, *repository.components)
            sources["nodeagent.list"] = " ".join(words) + "\n"
        if self.offline and (directory := self._index_cache()):
            sources["nodeagent-cache.list"] = f"deb [trusted=yes] file:{directory} ./\n"
        # The host's own sources have DKMS, the headers and the precompiled modules.
        for path, text in _host_sources().items():
            sources[f"{path.parent.name}-{path.name}"] = filter_sources(
                repository, path.name, text, self.offline
            )
        self._write_sources(sources)
        for name in ("lists", "archives"):
            (self.home / name / "partial").mkdir(parents=True, exist_ok=True)
        self._pin(Request())
        command = ["apt-get", "update", "-q", "-oAPT::Update::Error-Mode=any", *self._options()]
        if self.scratch:
            settings = self.home / "apt.conf"
            files.write(settings, _NO_HOOKS)
            command.append(f"--config-file={settings}")
        result = self._run_update(command)
        return None if result.ok else _index_failure(result.errors)

    def _index_cache(self) -> Path | None:
        """Makes a repository of the cached files, which are trusted as the image that holds them is."""
        directory = self.home / "cache"
        directory.mkdir(parents=True, exist_ok=True)
        for name, target in (("opt", Path("/opt")), ("kept", paths.KEPT)):
            if not (directory / name).is_symlink():
                (directory / name).symlink_to(target)
        stanzas = []
        for path in cached(".deb"):
            control = programs.run("dpkg-deb", "--field", str(path))
            if control.ok:
                with open(path, "rb") as file:
                    digest = hashlib.file_digest(file, "sha256").hexdigest()
                name = str(path).removeprefix(str(paths.KEPT.parent))
                facts = f"Filename: .{name}\nSize: {path.stat().st_size}\nSHA256: {digest}"
                stanzas.append(f"{control.output.strip()}\n{facts}\n\n")
        files.write(directory / "Packages", "".join(stanzas))
        return directory if stanzas else None

    def offered(self, name: str, origin: Origin = "any") -> list[str]:
        lines = programs.run("apt-cache", "madison", *self._options(), name).output.splitlines()
        rows = [[part.strip() for part in line.split("|", 2)] for line in lines if line.endswith("Packages")]
        versions = []
        for row in rows:
            if len(row) != 3:
                continue
            package, version, source = row
            found_in = "own" if self.repository.place in source else "others"
            origin_fits = self.offline or origin in ("any", found_in)
            if package == name and origin_fits:
                versions.append(version)
        return versions

    def precompiled(self, name: str, kernel: str) -> dict[str, str]:
        # A precompiled module's package has the kernel's version. Only its dependency tells the driver's.
        pattern = r"^Version: (\S+)$(?:\n.+)*?\nDepends: .*nvidia-kernel-common\S* \(>= ([0-9.]+)"
        stanzas = programs.run("apt-cache", "show", *self._options(), name).output.split("\n\n")
        by_driver = {}
        for stanza in reversed(stanzas):  # Of two packages for one driver, the first that apt lists wins.
            version_first = sorted(stanza.splitlines(), key=lambda line: not line.startswith("Version"))
            if match := re.search(pattern, "\n".join(version_first), re.M):
                package_version, driver_version = match.groups()
                by_driver[driver_version] = package_version
        return by_driver

    def exact_requirements(self, name: str, version: str) -> dict[str, str]:
        stanza = programs.run("apt-cache", "show", *self._options(), f"{name}={version}").output
        return parse_exact_requirements(stanza)

    def simulate(self, request: Request) -> Transaction:
        self._pin(request)
        result = programs.run(*self._install(request), "--simulate", seconds=120)
        if not result.ok:
            raise classify(result.output + result.errors, Cause.PACKAGE_INSTALL_FAILED)
        # The line of a package that is installed already has its old version in square brackets.
        return Transaction(
            added=frozenset(re.findall(r"^Inst ([^\s:]+)\S* \(", result.output, re.M)),
            changed=frozenset(re.findall(r"^Inst ([^\s:]+)\S* \[", result.output, re.M)),
            removed=frozenset(re.findall(r"^(?:Remv|Purg) ([^\s:]+)", result.output, re.M)),
        )

    def carry_out(self, request: Request, *, download_only: bool = False) -> None:
        if download_only:
            self._change([*self._install(request), "--download-only"])
        else:
            self._change(self._install(request), ["apt-get", "clean", *self._options()])

    def install_file(self, path: Path) -> None:
        # With the host's own sources, from which a missing dependency may come. A hold is respected.
        flags = ["--reinstall", "--allow-downgrades", "--no-remove", "--no-install-recommends"]
        self._change(["apt-get", "install", "-qy", *self._unattended(), *flags, str(path)])

    def uninstall(self, name: str) -> None:
        self._change(["apt-get", "remove", "-qy", *self._unattended(), name])

    def keep_new(self, request: Request, transaction: Transaction, directory: Path) -> None:
        others = (transaction.added | transaction.changed) - request.exact.keys()
        self._download([*(f"{n}={v}" for n, v in request.exact.items()), *sorted(others)], directory)

    def keep_installed(self, versions: Mapping[str, str], directory: Path) -> None:
        self._download([f"{name}={version}" for name, version in versions.items()], directory)

    def _download(self, names: list[str], directory: Path) -> None:
        as_root = "-oAPT::Sandbox::User=root"
        self._change(
            ["env", f"--chdir={directory}", "apt-get", "download", "-q", as_root, *self._options(), *names]
        )

    def _pin(self, request: Request) -> None:
        """Pin every driver package to the request's driver, and to its exact build where there is one.

        apt would take the newest of each dependency, and two archives have builds of the same version.
        """
        exact = [version for version in request.exact.values() if upstream(version) == request.driver]
        versions = [*exact[:1], f"{request.driver}-*"] if request.driver else []
        stanzas = [
            f"Package: {_DRIVER_GLOBS}\nPin: version {version}\nPin-Priority: {1100 - rank}\n\n"
            for rank, version in enumerate(versions)
        ]
        files.write(self.home / "preferences", "".join(stanzas) + (files.read("/etc/apt/preferences") or ""))

    def _options(self) -> list[str]:
        settings = {
            "Dir::Etc::SourceList": "/dev/null",
            "Dir::Etc::SourceParts": self.home / "sources",
            "Dir::Etc::Preferences": self.home / "preferences",
            "Dir::State::Lists": self.home / "lists",
            "Dir::Cache": self.home,
            "Dir::Cache::Archives": self.home / "archives",
            "Acquire::Languages": "none",
            "Acquire::Retries": 0,
        }
        if self.scratch:
            settings["Dir::Log"] = self.home  # Even a simulation logs its plan.
        return [f"-o{key}={value}" for key, value in settings.items()]

    def _unattended(self) -> list[str]:
        # apt waits for the lock itself. Waiting first and then starting it would be a race.
        return [f"-oDPkg::Lock::Timeout={self.lock_seconds}", "-oDpkg::Use-Pty=0"]

    def _install(self, request: Request) -> list[str]:
        flags = [*self._unattended(), "--no-install-recommends"]
        flags += [f"-oDpkg::Options::={option}" for option in _KEEP_EDITS]
        flags += ["--allow-change-held-packages", "--allow-downgrades"]
        if request.driver:
            flags.append("--ignore-hold")
        if request.fix_broken:
            flags.append("--fix-broken")
        if request.reinstall:
            flags.append("--reinstall")
        names = [f"{name}={version}" for name, version in request.exact.items()]
        names += [*request.newest, *(f"{name}-" for name in request.remove)]
        return ["apt-get", "install", "-qy", *flags, *self._options(), *names]

    def _change(self, *commands: list[str]) -> None:
        result = self._run(*commands)
        if not result.ok:
            raise classify(result.errors, Cause.PACKAGE_INSTALL_FAILED)
