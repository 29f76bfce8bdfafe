"""Pulls from an OCI registry (distribution specification 1.1)."""

import base64
import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urljoin, urlsplit

import msgspec

from nodeagent.config.schema import Registry
from nodeagent.errors import Cause, Failure
from nodeagent.host import http, imds

_MANIFESTS = (
    "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, "
    "application/vnd.docker.distribution.manifest.list.v2+json, "
    "application/vnd.docker.distribution.manifest.v2+json"
)
_MOST_PAGES = 200
T = TypeVar("T")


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


@dataclass(frozen=True)
class Access:
    """How registries are reached."""

    registries: tuple[Registry, ...]
    imds_endpoint: str


def split(reference: str) -> tuple[str, str]:
    """The repository and the tag or digest."""
    name, _, digest = reference.partition("@")
    tagged = re.fullmatch(r"(.*):([^:/]+)", name)
    return tagged[1] if tagged else name, digest or (tagged[2] if tagged else "latest")


class Client:
    """For one repository. `cause` is for content that is missing or wrong."""

    def __init__(self, repository: str, access: Access, cause: Cause) -> None:
        self._host, _, self._name = repository.partition("/")
        self._settings = next((r for r in access.registries if r.host == self._host), Registry(self._host))
        self._base = f"{'http' if self._settings.plain_http else 'https'}://{self._host}"
        self._access, self._cause = access, cause
        self._authorization: dict[str, str] = {}
        self.repository = repository

    def tags(self) -> list[str]:
        """Empty for a mirror that cannot or may not list them."""
        tags: list[str] = []
        url = self._url("tags/list?n=1000")
        for _ in range(_MOST_PAGES):
            with self._opened(url, refusal_is_fatal=False) as reply:
                if 400 <= reply.status < 500 and reply.status != 429:
                    break
                tags += self._decode(reply.checked().body(8 << 20), _Tags).tags or []
                following = re.search(r'<([^>]+)>;\s*rel="?next', reply.headers.get("Link", ""))
            # A link to another host would take the token there.
            if not following or not (url := urljoin(url, following[1])).startswith(f"{self._base}/"):
                break
        return tags

    def layers(self, reference: str, architecture: str, *, nested: bool = False) -> list[Descriptor] | None:
        """None where the registry has no such tag."""
        with self._opened(self._url(f"manifests/{reference}"), headers={"Accept": _MANIFESTS}) as reply:
            if reply.status == 404:
                return None
            body = reply.checked().body(4 << 20)
        if ":" in reference and self._hex(reference) != hashlib.sha256(body).hexdigest():
            raise Failure(
                self._cause, f"the manifest of {self.repository} does not have the digest {reference}"
            )
        manifest = self._decode(body, _Manifest)
        if not manifest.manifests or nested:
            return manifest.layers
        for entry in manifest.manifests:
            if (entry.platform.get("os", "linux"), entry.platform.get("architecture")) == (
                "linux",
                architecture,
            ):
                return self.layers(f"sha256:{self._hex(entry.digest)}", architecture, nested=True)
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
        except (msgspec.DecodeError, RecursionError):
            # Not quoted, because it may be a token.
            raise Failure(
                Cause.REGISTRY_UNREACHABLE, f"{self._host} does not answer as a registry does"
            ) from None

    @contextmanager
    def _opened(
        self, url: str, headers: dict[str, str] | None = None, refusal_is_fatal: bool = True
    ) -> Iterator[http.Reply]:
        for challenged in (False, True):
            with http.opened(
                url, Cause.REGISTRY_UNREACHABLE, headers=(headers or {}) | self._authorization
            ) as reply:
                if reply.status == 401 and not challenged:
                    self._authorization = self._answer(reply.headers.get("WWW-Authenticate", ""))
                    continue
                yield (
                    reply.checked(Cause.REGISTRY_UNAUTHORIZED)
                    if refusal_is_fatal and reply.status in (401, 403)
                    else reply
                )
                return

    def _answer(self, challenge: str) -> dict[str, str]:
        basic = self._basic()
        if not challenge.lower().startswith("bearer"):
            return basic
        fields = {key.lower(): value for key, value in re.findall(r'(\w+)="([^"]*)"', challenge)}
        realm = fields.get("realm", "")
        if urlsplit(realm).scheme not in ("https", urlsplit(self._base).scheme):
            raise Failure(Cause.REGISTRY_UNAUTHORIZED, f"{self._host} asks for a login without TLS")
        query = {"service": fields.get("service", self._host), "scope": f"repository:{self._name}:pull"}
        token = self._token(realm, ("token", "access_token"), params=query, headers=basic)
        return {"Authorization": f"Bearer {token}"}

    def _basic(self) -> dict[str, str]:
        settings = self._settings
        if settings.managed_identity:
            # ACR trades the VM's token for one of its own, which is then the password of a user of zeros.
            identity = imds.token(
                self._access.imds_endpoint, "https://containerregistry.azure.net", settings.client_id
            )
            form = {"grant_type": "access_token", "service": self._host, "access_token": identity}
            user = "00000000-0000-0000-0000-000000000000"
            password = self._token(
                f"{self._base}/oauth2/exchange", ("refresh_token",), data=form, allow_redirects=False
            )
        elif settings.username and settings.password_file:
            user, password = settings.username, Path(settings.password_file).read_text().strip()
        else:
            return {}
        return {"Authorization": f"Basic {base64.b64encode(f'{user}:{password}'.encode()).decode()}"}

    def _token(self, url: str, keys: tuple[str, ...], **options: Any) -> str:
        with http.opened(url, Cause.REGISTRY_UNREACHABLE, **options) as reply:
            refused = Cause.REGISTRY_UNAUTHORIZED if reply.status in (400, 401, 403) else None
            document = self._decode(reply.checked(refused).body(), dict[str, Any])
        for token in (document.get(key) for key in keys):
            if isinstance(token, str) and re.fullmatch(r"[!-~]+", token):
                return token
        raise Failure(Cause.REGISTRY_UNAUTHORIZED, f"{url} gave no token")
