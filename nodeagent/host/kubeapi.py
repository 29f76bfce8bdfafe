"""Reads from the Kubernetes API with kubelet's credential."""

import base64
import json
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from nodeagent.errors import Cause, Failure
from nodeagent.host import http


class Unreachable(Exception):
    """The API server is down or overloaded, which says nothing about this node."""


def _entry(document: Any, kind: str, name: str) -> dict[str, Any]:
    return dict(next(entry[kind] for entry in document[f"{kind}s"] if entry["name"] == name))


def _connection(kubeconfig: Path, stack: ExitStack) -> tuple[str, dict[str, Any]]:
    """Read for each request, because kubelet rotates its certificate."""
    import yaml

    def file(section: dict[str, Any], key: str) -> str | None:
        if data := section.get(f"{key}-data"):
            memory = stack.enter_context(os.fdopen(os.memfd_create(key), "wb", 0))  # Keys stay off the disk.
            memory.write(base64.b64decode(data))
            return f"/proc/self/fd/{memory.fileno()}"
        if not section.get(key):
            return None
        os.stat(path := kubeconfig.parent / section[key])
        return str(path)

    try:
        document = yaml.safe_load(kubeconfig.read_bytes())
        context = _entry(document, "context", document["current-context"])
        cluster, user = (
            _entry(document, "cluster", context["cluster"]),
            _entry(document, "user", context["user"]),
        )
        options: dict[str, Any] = {}
        if authority := file(cluster, "certificate-authority"):
            options["verify"] = authority
        if certificate := file(user, "client-certificate"):
            options["cert"] = certificate, file(user, "client-key")
        elif token := user.get("token") or Path(file(user, "tokenFile") or os.devnull).read_text().strip():
            options["headers"] = {"Authorization": f"Bearer {token}"}
        else:
            raise Failure(
                Cause.DRA_CREDENTIAL_FAILED, f"{kubeconfig} has neither a client certificate nor a token"
            )
        return str(cluster["server"]).rstrip("/"), options
    except OSError as error:
        # kubelet writes these files once it has joined the cluster.
        raise Unreachable(f"{error.filename}: {error.strerror}") from None
    except (yaml.YAMLError, LookupError, TypeError, ValueError, StopIteration):
        # The parser's own message would quote the file, and with it the credential.
        raise Failure(Cause.DRA_CREDENTIAL_FAILED, f"{kubeconfig} is not a valid kubeconfig") from None


def get(kubeconfig: str, path: str, **query: str) -> dict[str, Any] | None:
    """None where the server does not have it."""
    cause = Cause.DRA_CREDENTIAL_FAILED
    with ExitStack() as stack:
        server, options = _connection(Path(kubeconfig), stack)
        try:
            with http.opened(server + path, cause, direct=True, seconds=5, params=query, **options) as reply:
                body = reply.body(8 << 20)
        except Failure as failure:
            raise Unreachable(failure.message) if failure.transient else failure from None
    if reply.status in (401, 403):
        raise Failure(
            cause, f"{server} answered HTTP {reply.status} to {path} with the credential in {kubeconfig}"
        )
    if reply.status == 404:
        return None
    try:
        if reply.status == 200:
            return dict(json.loads(body))
    except (ValueError, TypeError):
        raise Unreachable(f"{server} did not answer in JSON") from None
    raise Unreachable(f"{server} answered HTTP {reply.status}")


def resource_version(kubeconfig: str) -> str | None:
    """The version of resource.k8s.io that has ResourceSlices, if the cluster serves one."""
    group = get(kubeconfig, "/apis/resource.k8s.io") or {}
    served = {entry.get("version") for entry in group.get("versions", [])}
    return next((version for version in ("v1", "v1beta2", "v1beta1") if version in served), None)


def published_gpus(kubeconfig: str, node: str, driver: str) -> int:
    """The whole GPUs in the newest generation of the node's ResourceSlices."""
    path = f"/apis/resource.k8s.io/{resource_version(kubeconfig) or 'v1'}/resourceslices"
    found = get(kubeconfig, path, fieldSelector=f"spec.nodeName={node},spec.driver={driver}") or {}
    specs = [item["spec"] for item in found.get("items", [])]
    newest = max((spec["pool"]["generation"] for spec in specs), default=0)
    devices = [
        device
        for spec in specs
        if spec["pool"]["generation"] == newest
        for device in spec.get("devices") or []
    ]
    attributes = [device.get("basic", device).get("attributes", {}) for device in devices]
    return len({each.get("parentUUID", each.get("uuid", {})).get("string") for each in attributes} - {None})
