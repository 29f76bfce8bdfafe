"""The Kubernetes API."""

import json
from contextlib import ExitStack
from typing import Any

from nodeagent import __version__
from nodeagent.errors import Cause, Failure
from nodeagent.host import http
from nodeagent.host.kubeconfig import Kubeconfig, Unreachable

RESOURCE_VERSIONS = ("v1", "v1beta2", "v1beta1")


def request(
    kubeconfig: Kubeconfig, method: str, path: str, body: object = None, **query: str
) -> dict[str, Any] | None:
    """None where the server does not have it."""
    cause = Cause.DRA_CREDENTIAL_FAILED
    with ExitStack() as stack:
        server, options = kubeconfig.connection(stack)
        kind = "strategic-merge-patch+json" if method == "PATCH" else "json"
        options["headers"] |= {
            "User-Agent": f"nodeagent/{__version__}",
            "Content-Type": f"application/{kind}",
        }
        options |= {"method": method, "params": query} | ({"data": json.dumps(body)} if body else {})
        try:
            with http.opened(server + path, cause, direct=True, seconds=5, **options) as reply:
                answer = reply.body(8 << 20)
        except Failure as failure:
            raise Unreachable(failure.message) if failure.transient else failure from None
    if reply.status == 404:
        return None
    if reply.status == 401:
        kubeconfig.distrust()
    if reply.status in (400, 401, 403, 422):
        why = f"{server} answered HTTP {reply.status} to {method} {path}"
        raise Failure(cause, f"{why} with the credential in {kubeconfig.path}")
    try:
        if reply.status in (200, 201):
            return dict(json.loads(answer))
    except (ValueError, TypeError, RecursionError):
        raise Unreachable(f"{server} did not answer in JSON") from None
    raise Unreachable(f"{server} answered HTTP {reply.status}")


def resource_version(kubeconfig: Kubeconfig) -> str | None:
    """The version of resource.k8s.io that has ResourceSlices, if the cluster serves one."""
    group = request(kubeconfig, "GET", "/apis/resource.k8s.io") or {}
    served = {entry.get("version") for entry in group.get("versions", [])}
    return next((version for version in RESOURCE_VERSIONS if version in served), None)


def _slices(kubeconfig: Kubeconfig, method: str, version: str, node: str, driver: str) -> dict[str, Any]:
    path, selector = f"/apis/resource.k8s.io/{version}/resourceslices", f"spec.nodeName={node}"
    return request(kubeconfig, method, path, fieldSelector=f"{selector},spec.driver={driver}") or {}


def published(kubeconfig: Kubeconfig, node: str, driver: str) -> set[str]:
    """The devices in the newest generation of the node's ResourceSlices, by UUID or else by name."""
    found = _slices(kubeconfig, "GET", resource_version(kubeconfig) or "v1", node, driver)
    specs = [item["spec"] for item in found.get("items", [])]
    newest = max((spec["pool"]["generation"] for spec in specs), default=0)
    devices = [
        device
        for spec in specs
        if spec["pool"]["generation"] == newest
        for device in spec.get("devices") or []
    ]
    return {
        device.get("basic", device).get("attributes", {}).get("uuid", {}).get("string") or device["name"]
        for device in devices
    }


def unpublish(kubeconfig: Kubeconfig, node: str, driver: str) -> None:
    if version := resource_version(kubeconfig):
        _slices(kubeconfig, "DELETE", version, node, driver)
