"""Azure's Instance Metadata Service."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from nodeagent.model.errors import Cause, Failure
from nodeagent.model.facts import SIZE_NAME
from nodeagent.system import netlink
from nodeagent.system.web import http

_HEADERS = {"Metadata": "true"}
_VISIBLE_ASCII = "[!-~]+"


@dataclass(frozen=True)
class Instance:
    size: str
    tags: dict[str, str] = field(repr=False)  # People keep secrets in tags.


def parse(body: bytes) -> Instance:
    """Read the VM's size and tags from IMDS's answer.

    Errors never quote the document, which holds user data and keys.
    """
    try:
        compute = json.loads(body)
        size = compute["vmSize"]
        tags = compute.get("tagsList") or []
        if re.fullmatch(SIZE_NAME, size):
            return Instance(size, {str(tag["name"]): str(tag["value"]) for tag in tags})
        why = "its vmSize is not the name of a size"
    except (ValueError, RecursionError):
        why = "it is not JSON"
    except (LookupError, TypeError):
        why = "it is not the document of a VM"
    raise Failure(Cause.IMDS_FAILED, f"IMDS answered, but {why}", transient=True)


def ask(endpoint: str, seconds: float) -> Instance:
    """Ask IMDS once for the VM's size and tags."""
    try:
        host = urlsplit(endpoint).hostname or ""
    except ValueError:
        raise Failure(Cause.IMDS_FAILED, "imds.endpoint is not an address") from None
    url = f"{endpoint.rstrip('/')}/metadata/instance/compute"
    query = {"api-version": "2021-02-01"}
    try:
        with http.opened(
            url, Cause.IMDS_FAILED, direct=True, seconds=seconds, params=query, headers=_HEADERS
        ) as reply:
            return parse(_body(reply, url, Cause.IMDS_FAILED))
    except Failure:
        # Only now, because importing what reads the routes would add a tenth to every warm boot.
        if why := netlink.why_no_route(host):
            raise Failure(Cause.IMDS_FAILED, why, transient=True) from None
        raise


def _body(reply: http.Reply, url: str, cause: Cause) -> bytes:
    if reply.status == 200:
        return reply.body()
    # 410 lasts up to 70 s while the host is updated, and 404 is seen early in a boot.
    passing = reply.status in (404, 410, 429) or reply.status >= 500
    raise Failure(cause, f"{url} answered HTTP {reply.status}", transient=passing)


def token(endpoint: str, resource: str, client_id: str | None) -> str:
    """An access token of the VM's managed identity."""
    url = f"{endpoint.rstrip('/')}/metadata/identity/oauth2/token"
    cause = Cause.REGISTRY_UNAUTHORIZED
    query = {"api-version": "2018-02-01", "resource": resource, "client_id": client_id}
    with http.opened(url, Cause.IMDS_FAILED, direct=True, params=query, headers=_HEADERS) as reply:
        body = _body(reply, url, cause)
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        found = json.loads(body)["access_token"]
        if re.fullmatch(_VISIBLE_ASCII, found):
            return str(found)
    raise Failure(cause, "IMDS gave no token for the managed identity", transient=True)
