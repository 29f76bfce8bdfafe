"""The Kubernetes API."""

import json
from collections import Counter
from contextlib import ExitStack
from http import HTTPStatus
from typing import TypeVar

import msgspec

from nodeagent import __version__
from nodeagent.kube.kubeconfig import Kubeconfig, Unreachable
from nodeagent.model.errors import Cause, Failure
from nodeagent.system.web import http

RESOURCE_VERSIONS = ("v1", "v1beta2", "v1beta1")
_SECONDS = 5
T = TypeVar("T")


class _Object(msgspec.Struct):
    pass


class _Version(msgspec.Struct):
    version: str


class _Group(msgspec.Struct):
    versions: list[_Version]


class _Attribute(msgspec.Struct):
    string: str = ""


class _Device(msgspec.Struct):
    name: str = ""
    attributes: dict[str, _Attribute] = {}
    basic: "_Device | None" = None  # v1beta1 has the attributes here.


class _Pool(msgspec.Struct, frozen=True, rename="camel"):
    name: str
    generation: int
    resource_slice_count: int


class _Spec(msgspec.Struct):
    pool: _Pool
    devices: list[_Device] | None = None


class _Slice(msgspec.Struct):
    spec: _Spec


class _Slices(msgspec.Struct):
    items: list[_Slice] | None


def request(kubeconfig: Kubeconfig, method: str, path: str, body: object = None, **query: str) -> object:
    """Send a request whose answer's content is not needed. Returns None for HTTP 404."""
    return _exchange(kubeconfig, method, path, body, query, _Object)


def create(kubeconfig: Kubeconfig, path: str, body: object) -> None:
    """Make an object, unless one of its name exists."""
    _exchange(kubeconfig, "POST", path, body, {}, _Object, nothing_to_do=HTTPStatus.CONFLICT)


def read(kubeconfig: Kubeconfig, path: str, shape: type[T], **query: str) -> T | None:
    """Get an object, decoded as `shape`. Returns None for HTTP 404."""
    return _exchange(kubeconfig, "GET", path, None, query, shape)


def _exchange(
    kubeconfig: Kubeconfig,
    method: str,
    path: str,
    body: object,
    query: dict[str, str],
    shape: type[T],
    nothing_to_do: int | None = None,
) -> T | None:
    cause = Cause.DRA_CREDENTIAL_FAILED
    with ExitStack() as stack:
        server, options = kubeconfig.connection(stack)
        kind = "strategic-merge-patch+json" if method == "PATCH" else "json"
        options["headers"] |= {
            "User-Agent": f"nodeagent/{__version__}",
            "Content-Type": f"application/{kind}",
        }
        options |= {"method": method, "params": query}
        if body:
            options["data"] = json.dumps(body)
        try:
            with http.opened(server + path, cause, direct=True, seconds=_SECONDS, **options) as reply:
                answer = reply.body(8 << 20)
        except Failure as failure:
            if failure.transient:
                raise Unreachable(failure.message) from None
            raise failure from None
    if reply.status in (404, nothing_to_do):
        return None
    if reply.status == 401:
        kubeconfig.forget_credential()
    if reply.status in (400, 401, 403, 422):
        why = f"{server} answered HTTP {reply.status} to {method} {path}"
        raise Failure(cause, f"{why} with the credential in {kubeconfig.path}")
    try:
        if reply.status in (200, 201):
            return msgspec.json.decode(answer, type=shape)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        raise Unreachable(f"{server} does not answer as an API server does") from None
    raise Unreachable(f"{server} answered HTTP {reply.status}")


def resource_version(kubeconfig: Kubeconfig) -> str | None:
    """The version of resource.k8s.io that has ResourceSlices, if the cluster serves one."""
    group = read(kubeconfig, "/apis/resource.k8s.io", _Group)
    served = {entry.version for entry in group.versions} if group else set()
    return next((version for version in RESOURCE_VERSIONS if version in served), None)


def _slices(version: str, node: str, driver: str) -> tuple[str, str]:
    """The path and the field selector for one driver's ResourceSlices on one node."""
    return f"/apis/resource.k8s.io/{version}/resourceslices", f"spec.nodeName={node},spec.driver={driver}"


def published(kubeconfig: Kubeconfig, node: str, driver: str) -> set[str]:
    """The devices, by UUID or else by name, in each pool's newest generation once that is whole."""
    path, selector = _slices(resource_version(kubeconfig) or "v1", node, driver)
    found = read(kubeconfig, path, _Slices, fieldSelector=selector)
    if not found or not found.items:
        return set()
    specs = [item.spec for item in found.items]
    counts = Counter(spec.pool for spec in specs)
    newest = {pool.name: pool for pool in sorted(counts, key=lambda pool: pool.generation)}
    whole = {pool for pool in newest.values() if counts[pool] == pool.resource_slice_count}
    devices = [device for spec in specs if spec.pool in whole for device in spec.devices or []]
    return {_uuid_or_name(device) for device in devices} - {""}


def _uuid_or_name(device: _Device) -> str:
    attributes = (device.basic or device).attributes
    return attributes.get("uuid", _Attribute()).string or device.name


def unpublish(kubeconfig: Kubeconfig, node: str, driver: str) -> None:
    """Delete the driver's ResourceSlices for this node."""
    if version := resource_version(kubeconfig):
        path, selector = _slices(version, node, driver)
        request(kubeconfig, "DELETE", path, fieldSelector=selector)
