"""Pulls from an OCI registry (distribution specification 1.1)."""

import base64
import hashlib
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar
from urllib.parse import quote, urljoin

import msgspec

from nodeagent.config.schema import Registry
from nodeagent.model.errors import Cause, Failure
from nodeagent.system.web import http

_MANIFESTS = (
    "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, "
    "application/vnd.docker.distribution.manifest.list.v2+json, "
    "application/vnd.docker.distribution.manifest.v2+json"
)
# For a list of tags: how many to ask for at once, and the limits of all pages together.
_PAGE = 1000
_LIST_BYTES = 4 << 20
_LIST_SECONDS = 120
T = TypeVar("T")
# Posts a form to a path of the registry, and returns the token that the answer has under that key.
PostForToken = Callable[[str, dict[str, str], str], str]


class Descriptor(msgspec.Struct):
    digest: str
    size: int
    annotations: dict[str, str] = {}
    platform: dict[str, Any] = {}


class _Manifest(msgspec.Struct):
    layers: list[Descriptor] = []
    manifests: list[Descriptor] = []


class _Tags(msgspec.Struct):
    tags: list[str] | None = None


class Identity(Protocol):
    """A cloud's identity for this machine, with which a registry may let it log in."""

    def login(self, registry: Registry, post_for_token: PostForToken) -> tuple[str, str]:
        """The user and the password."""


@dataclass(frozen=True)
class Access:
    """How registries are reached."""

    registries: tuple[Registry, ...]
    identity: Identity


def split(reference: str) -> tuple[str, str]:
    """The repository and the tag or digest."""
    name, _, digest = reference.partition("@")
    tagged = re.fullmatch(r"(.*):([^:/]+)", name)
    if tagged:
        repository, tag = tagged.groups()
        return repository, digest or tag
    return name, digest or "latest"


class Client:
    """A registry client for one repository. `cause` is for content that is missing or wrong."""

    def __init__(self, repository: str, access: Access, cause: Cause) -> None:
        self._host, _, self._name = repository.partition("/")
        self._settings = next((r for r in access.registries if r.host == self._host), Registry(self._host))
        self._base = f"{'http' if self._settings.plain_http else 'https'}://{self._host}"
        self._access = access
        self._cause = cause
        self._authorization: dict[str, str] = {}
        self.repository = repository

    def tags(self) -> list[str]:
        """The repository's tags, sorted. Empty for a mirror that cannot or may not list them."""
        tags: set[str] = set()
        url = self._url(f"tags/list?n={_PAGE}")
        room = _LIST_BYTES
        deadline = time.monotonic() + _LIST_SECONDS
        while url:
            if time.monotonic() > deadline:
                raise Failure(
                    Cause.REGISTRY_UNREACHABLE, f"the tags of {self.repository} do not end", transient=True
                )
            try:
                with self._opened(url) as reply:
                    if 400 <= reply.status < 500 and reply.status not in (408, 429):
                        break
                    body = reply.checked().body(room)
                    room -= len(body)
            except Failure as failure:
                if failure.transient or failure.cause is not Cause.REGISTRY_UNAUTHORIZED:
                    raise
                break
            page = self._decode(body, _Tags).tags or []
            if tags.issuperset(page):
                break
            tags.update(page)
            url = self._following(url, reply.headers.get("Link", ""), page)
        return sorted(tags)

    def _following(self, url: str, links: str, page: list[str]) -> str:
        """The address of the next page of tags. Empty after the last page."""
        link = re.search(r'<([^<>]{1,2000})>[^<,]*;\s*rel="?next', links)
        if link:
            with suppress(ValueError):
                linked = urljoin(url, link[1])
                # A link to another host would take the token there.
                if linked.startswith(f"{self._base}/"):
                    return linked
        # The link is optional after a full page.
        more = link or len(page) == _PAGE
        return self._url(f"tags/list?n={_PAGE}&last={quote(page[-1][:128])}") if more else ""

    def layers(self, reference: str, architecture: str, *, depth: int = 0) -> list[Descriptor] | None:
        """The layers of a tag or digest for that architecture. None where the registry has no such tag."""
        with self._opened(self._url(f"manifests/{reference}"), headers={"Accept": _MANIFESTS}) as reply:
            if reply.status == 404:
                return None
            body = reply.checked().body(4 << 20)
        if ":" in reference and self._hex(reference) != hashlib.sha256(body).hexdigest():
            raise Failure(
                self._cause, f"the manifest of {self.repository} does not have the digest {reference}"
            )
        manifest = self._decode(body, _Manifest)
        if not manifest.manifests or depth > 2:
            return manifest.layers
        # An entry with no platform, such as a further index, is for all of them.
        for entry in sorted(manifest.manifests, key=lambda entry: not entry.platform):
            system, machine = entry.platform.get("os", "linux"), entry.platform.get("architecture")
            if not entry.platform or (system, machine) == ("linux", architecture):
                return self.layers(f"sha256:{self._hex(entry.digest)}", architecture, depth=depth + 1)
        raise Failure(self._cause, f"{self.repository}:{reference} has nothing for linux/{architecture}")

    def pull(self, layer: Descriptor, path: Path) -> None:
        digest = self._hex(layer.digest)
        http.download(partial(self._blob, digest), path, self._cause, digest, layer.size)

    @contextmanager
    def _blob(self, digest: str, *, headers: dict[str, str]) -> Iterator[http.Reply]:
        with self._opened(self._url(f"blobs/sha256:{digest}"), headers=headers) as reply:
            yield reply.checked(self._cause) if reply.status == 404 else reply

    def _url(self, path: str) -> str:
        return f"{self._base}/v2/{self._name}/{path}"

    def _hex(self, digest: str) -> str:
        if not re.fullmatch("sha256:[0-9a-f]{64}", digest):
            raise Failure(self._cause, f"{self.repository} names a digest that is not a SHA-256")
        return digest[7:]

    def _decode(self, body: bytes, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(body, type=kind)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            # Not quoted, because it may be a token.
            raise Failure(
                Cause.REGISTRY_UNREACHABLE, f"{self._host} does not answer as a registry does"
            ) from None

    @contextmanager
    def _opened(self, url: str, headers: dict[str, str] | None = None) -> Iterator[http.Reply]:
        """Request `url`, and once more with a login if the registry asks for one."""
        for challenged in (False, True):
            with http.opened(
                url, Cause.REGISTRY_UNREACHABLE, headers=(headers or {}) | self._authorization
            ) as reply:
                # The storage behind a redirect has no claim to the registry's password.
                if reply.status == 401 and not (challenged or reply.from_elsewhere):
                    self._authorization = self._answer(reply.headers.get("WWW-Authenticate", ""))
                    continue
                yield reply.checked(Cause.REGISTRY_UNAUTHORIZED) if reply.status in (401, 403) else reply
                return

    def _answer(self, challenge: str) -> dict[str, str]:
        """The Authorization header that answers a WWW-Authenticate challenge."""
        basic = self._basic()
        # There may be several challenges, and a value need not be quoted.
        bearer = re.search(r"(?:^|,) ?bearer (.*)", challenge[:4096], re.I)
        if not bearer:
            return basic
        pairs = re.findall(r'\b(\w+) *= *(?:"([^"]*)"|([^\s,]*))', bearer[1])
        fields = {key.lower(): quoted or bare for key, quoted, bare in reversed(pairs)}
        realm = fields.get("realm", "")
        realm_scheme = realm.partition("://")[0].lower()
        registry_scheme = self._base.partition("://")[0]
        if realm_scheme not in ("https", registry_scheme):
            raise Failure(Cause.REGISTRY_UNAUTHORIZED, f"{self._host} asks for a login without TLS")
        # ACR lists tags only for the scope that its challenge names, metadata_read.
        scopes = sorted({f"repository:{self._name}:pull", *fields.get("scope", "").split()})
        query = {"service": fields.get("service", self._host), "scope": scopes}
        token = self._token(realm, ("token", "access_token"), params=query, headers=basic)
        return {"Authorization": f"Bearer {token}"}

    def _basic(self) -> dict[str, str]:
        settings = self._settings
        if settings.managed_identity:
            user, password = self._access.identity.login(settings, self._post_for_token)
        elif settings.username and settings.password_file:
            user, password = settings.username, Path(settings.password_file).read_text().strip()
        else:
            return {}
        credentials = base64.b64encode(f"{user}:{password}".encode()).decode()
        return {"Authorization": f"Basic {credentials}"}

    def _post_for_token(self, path: str, form: dict[str, str], key: str) -> str:
        return self._token(f"{self._base}{path}", (key,), data=form, allow_redirects=False)

    def _token(self, url: str, keys: tuple[str, ...], **options: Any) -> str:
        with http.opened(url, Cause.REGISTRY_UNREACHABLE, **options) as reply:
            refused = Cause.REGISTRY_UNAUTHORIZED if reply.status in (400, 401, 403) else None
            document = self._decode(reply.checked(refused).body(), dict[str, Any])
        for token in (document.get(key) for key in keys):
            if isinstance(token, str) and re.fullmatch(r"[!-~]+", token):
                return token
        raise Failure(Cause.REGISTRY_UNAUTHORIZED, f"{url} gave no token")
