"""A package repository, and its pinned key."""

import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from nodeagent.model.errors import Cause, Failure
from nodeagent.system.packages import openpgp
from nodeagent.system.web import http


@dataclass(frozen=True, kw_only=True)
class Repository:
    name: str
    url: str
    key_url: str
    fingerprints: tuple[str, ...]
    suite: str = ""
    components: tuple[str, ...] = ()
    named: bool = False  # Whether the configuration gives its address. Offline, no other is used.

    @property
    def place(self) -> str:
        """The address as apt shows and compares it: with no scheme and no credentials."""
        return re.sub(r"^\w+:(//([^/]*@)?)?", "", self.url)


def fetch_key(repository: Repository) -> bytes:
    """Fetch the repository's key file, and return only the pinned keys in it."""
    url = repository.key_url
    if url.startswith("file:"):
        data = Path(unquote(urlsplit(url).path)).read_bytes()
    else:
        with http.opened(url, Cause.DOWNLOAD_FAILED) as reply:
            data = reply.checked().body()
    try:
        keys = openpgp.keys(data)
    except ValueError as error:
        raise Failure(Cause.UNTRUSTED_KEY, f"{url} is no use as a key: {error}") from None
    if trusted := b"".join(keys.get(fingerprint, b"") for fingerprint in repository.fingerprints):
        return trusted
    found = ", ".join(list(keys)[:4]) or "none"
    pinned = ", ".join(repository.fingerprints[:4]) or "none"
    raise Failure(Cause.UNTRUSTED_KEY, f"{url} holds {found}, but the pinned fingerprint is {pinned}")
