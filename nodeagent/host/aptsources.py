"""The agent's own apt sources.

They are kept apart from /etc/apt, so that unattended upgrades never see NVIDIA's repository, and so that a
host that lists the same repository under another key never meets apt's "Conflicting values for Signed-By".
"""

import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from nodeagent import paths
from nodeagent.errors import Cause, Failure
from nodeagent.host import files, http, openpgp, programs


@dataclass(frozen=True, kw_only=True)
class Repository:
    name: str
    url: str
    suite: str
    components: tuple[str, ...]
    key_url: str
    fingerprints: tuple[str, ...]

    @property
    def home(self) -> Path:
        return paths.APT / self.name

    @property
    def place(self) -> str:
        """The address as apt shows and compares it: with no scheme and no credentials."""
        return re.sub(r"^\w+:(//([^/]*@)?)?", "", self.url)


def fetch_key(repository: Repository) -> bytes:
    """Only the pinned keys, whatever else the file holds."""
    url = repository.key_url
    if url.startswith("file:"):
        data = Path(unquote(urlsplit(url).path)).read_bytes()
    else:
        reply = http.get(url, Cause.DOWNLOAD_FAILED, direct=False, seconds=30, proxies=_apt_proxies(url))
        if reply.status != 200:
            passing = reply.status in (408, 429) or reply.status >= 500
            raise Failure(Cause.DOWNLOAD_FAILED, f"{url} answered HTTP {reply.status}", transient=passing)
        data = reply.body
    try:
        keys = openpgp.keys(data)
    except ValueError as error:
        raise Failure(Cause.UNTRUSTED_KEY, f"{url} is no use as a key: {error}") from None
    if trusted := b"".join(keys.get(fingerprint, b"") for fingerprint in repository.fingerprints):
        return trusted
    found, pinned = (", ".join(list(names)[:4]) or "none" for names in (keys, repository.fingerprints))
    raise Failure(Cause.UNTRUSTED_KEY, f"{url} holds {found}, but the pinned fingerprint is {pinned}")


def _apt_proxies(url: str) -> dict[str, str]:
    """The key takes the same way as the packages, which apt's own settings decide first."""
    settings = dict(re.findall(r'^Acquire::(\S+) "(.*)";$', programs.run("apt-config", "dump").output, re.M))
    settings = {key.lower(): value for key, value in settings.items() if value}
    scheme, host = url.partition(":")[0], re.sub(r"^\w+://([^/]*@)?|[:/].*", "", url)
    keys = [f"{name}::proxy{suffix}" for suffix in (f"::{host}", "") for name in (scheme, "http")]
    proxy = next((settings[key] for key in keys if key in settings), None)
    return {} if proxy is None else {scheme: "" if proxy.upper() == "DIRECT" else proxy}


def without(repository: Repository, name: str, text: str) -> str:
    """A sources file of the host, less its entries for this repository."""
    separator = "\n\n" if name.endswith(".sources") else "\n"
    mention = re.compile(rf"[:/@]{re.escape(repository.place)}/?(\s|$)")
    entries = re.split(r"\n[ \t\r]*\n" if name.endswith(".sources") else "\n", text)
    return separator.join(entry for entry in entries if not mention.search(entry))


def prepare(repository: Repository) -> None:
    """Lays out the repository beside copies of the host's sources, which have DKMS and the headers."""
    key = repository.home / "key.gpg"
    files.write(key, fetch_key(repository))
    line = " ".join((f"deb [signed-by={key}]", repository.url, repository.suite, *repository.components))
    sources = {"nodeagent.list": line + "\n"}
    parts = Path("/etc/apt/sources.list.d")
    for path in (Path("/etc/apt/sources.list"), *(parts / name for name in files.listing(parts) or [])):
        if path.suffix in (".list", ".sources") and (text := files.read(path)):
            sources[f"{path.parent.name}-{path.name}"] = without(repository, path.name, text)
    directory = repository.home / "sources"
    for name, text in sources.items():
        files.write(directory / name, text, 0o600)  # An address may hold a password.
    for name in set(files.listing(directory) or []) - sources.keys():
        (directory / name).unlink()
    for name in ("lists", "archives"):
        (repository.home / name / "partial").mkdir(parents=True, exist_ok=True)
    pin(repository)


def pin(repository: Repository, *versions: str) -> None:
    """Makes apt prefer these versions of the driver's packages, in order, also as dependencies."""
    stanzas = [
        f"Package: *nvidia* libnvsdm* libxnvctrl*\nPin: version {version}\nPin-Priority: {1100 - rank}\n\n"
        for rank, version in enumerate(versions)
    ]
    files.write(
        repository.home / "preferences", "".join(stanzas) + (files.read("/etc/apt/preferences") or "")
    )


def options(repository: Repository) -> list[str]:
    home = repository.home
    settings = {
        "Dir::Etc::SourceList": "/dev/null",
        "Dir::Etc::SourceParts": home / "sources",
        "Dir::Etc::Preferences": home / "preferences",
        "Dir::State::Lists": home / "lists",
        "Dir::Cache": home,
        "Dir::Cache::Archives": home / "archives",
        "Acquire::Languages": "none",
        "Acquire::Retries": 0,
    }
    return [f"-o{key}={value}" for key, value in settings.items()]
