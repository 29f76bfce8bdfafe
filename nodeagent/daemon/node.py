"""Brings the Node object up to date, sending only what differs."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NotRequired, TypedDict

from nodeagent.config.schema import Cluster
from nodeagent.host import kubeapi, statusfile
from nodeagent.host.kubeconfig import Kubeconfig, Unreachable
from nodeagent.status import Status, reason_of

CONDITION = "GPUReady"
_OWNED = "nodeagent/labels"  # The annotation that lists the labels which the agent may remove.
_OWNED_BY_NFD = "nfd.node.kubernetes.io/feature-labels"
_CORDONED = "nodeagent/cordoned"
_TIMESTAMP = "nvidia.com/gfd.timestamp"


class _Metadata(TypedDict, total=False):
    resourceVersion: str
    labels: dict[str, str] | None
    annotations: dict[str, str] | None


class _Spec(TypedDict, total=False):
    unschedulable: bool


class _Status(TypedDict, total=False):
    conditions: list[dict[str, str | None]] | None


class _Node(TypedDict):
    metadata: _Metadata
    spec: NotRequired[_Spec]
    status: _Status


@dataclass(frozen=True)
class News:
    settings: Cluster
    labels: Mapping[str, str] | None  # None while they are unknown, and the old ones stay.
    status: str
    reason: str
    message: str
    cordon: bool | None = None  # None leaves the Node as it is.


NOTHING = News(Cluster(False, False, False), {}, "", "", "", False)  # Takes back all that was said.


def condition_of(status: Status) -> tuple[str, str, str]:
    """Its message stays the same through a bring-up, so that the steps cost no request each."""
    ready, error = status["conditions"][0], status["error"]
    if ready["status"] == "False" and error:
        return "False", reason_of(error), f"E{error['code']} {error['name']}: {error['message']}"[:1000]
    if ready["reason"] == "InProgress":
        return "False", "InProgress", "the GPUs are not ready yet; see `nodeagent status`"
    return ready["status"], ready["reason"], ready["message"]


def label_patch(metadata: _Metadata, wanted: Mapping[str, str]) -> dict[str, Any] | None:
    labels, annotations = metadata.get("labels") or {}, metadata.get("annotations") or {}
    theirs = set(annotations.get(_OWNED_BY_NFD, "").split(","))  # GPU Feature Discovery itself runs here.
    ours = {key: value for key, value in wanted.items() if key not in theirs}
    stamped = any(key.startswith("nvidia.com/") for key in ours) and _TIMESTAMP not in theirs
    owned = sorted([*ours, *[_TIMESTAMP] * stamped])
    gone = set(annotations.get(_OWNED, "").split(",")) - theirs - set(owned)
    changes: dict[str, str | None] = {key: None for key in gone if key in labels}
    changes |= {key: value for key, value in ours.items() if labels.get(key) != value}
    if not changes and annotations.get(_OWNED, "") == ",".join(owned):
        return None
    changes |= {_TIMESTAMP: str(int(time.time()))} if stamped else {}
    return {"metadata": {"labels": changes, "annotations": {_OWNED: ",".join(owned) or None}}}


def cordon_patch(node: _Node, news: News) -> dict[str, Any] | None:
    """A cordon that was there first is somebody else's, and is never lifted."""
    ours = _CORDONED in (node["metadata"].get("annotations") or {})
    cordoned = node.get("spec", {}).get("unschedulable")
    if not ((news.cordon and not cordoned) or (news.cordon is False and ours)):
        return None
    # With the version, the patch fails if somebody has cordoned the Node meanwhile.
    metadata = {
        "resourceVersion": node["metadata"].get("resourceVersion"),
        "annotations": {_CORDONED: news.reason if news.cordon else None},
    }
    return {"metadata": metadata, "spec": {"unschedulable": news.cordon or None}}


def _event(name: str, news: News, now: str) -> dict[str, Any]:
    return {
        "metadata": {"generateName": f"{name[:200]}."},
        # kubectl describe finds a Node's events by a uid that is its name, as kubelet writes it.
        "involvedObject": {"apiVersion": "v1", "kind": "Node", "name": name, "uid": name},
        "source": {"component": "nodeagent", "host": name},
        "type": "Normal" if news.status == "True" else "Warning",
        "reason": news.reason,
        "message": news.message,
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }


def update(kubeconfig: Kubeconfig, name: str, news: News, announced: str | None) -> None:
    """`announced` is the reason that was last sent, for where no condition records it."""
    path, now = f"/api/v1/nodes/{name}", statusfile.timestamp()
    if not (node := kubeapi.read(kubeconfig, path, _Node)):
        raise Unreachable(f"the cluster has no Node {name}")
    if patch := cordon_patch(node, news):
        kubeapi.request(kubeconfig, "PATCH", path, patch)
    if news.labels is not None and (patch := label_patch(node["metadata"], news.labels)):
        kubeapi.request(kubeconfig, "PATCH", path, patch)
    old: dict[str, str | None] = next(
        (each for each in node["status"].get("conditions") or [] if each.get("type") == CONDITION), {}
    )
    new: dict[str, str] = {
        "type": CONDITION,
        "status": news.status,
        "reason": news.reason,
        "message": news.message,
    }
    if not news.settings.condition:
        new = {"type": CONDITION, "$patch": "delete"} if old else {}
    elif new.items() <= old.items():
        new = {}
    else:
        since = old.get("lastTransitionTime") if old.get("status") == news.status else None
        new |= {"lastHeartbeatTime": now, "lastTransitionTime": since or now}
    if new:
        kubeapi.request(kubeconfig, "PATCH", f"{path}/status", {"status": {"conditions": [new]}})
    changed = news.reason not in (old.get("reason", announced), "InProgress", "AgentStopped")
    if changed and news.settings.events:
        kubeapi.request(kubeconfig, "POST", "/api/v1/namespaces/default/events", _event(name, news, now))
