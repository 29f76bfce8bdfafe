"""The cluster's objects for DRA: the DeviceClasses, and the compute-domain plugin's account if wanted."""

from argparse import Namespace
from contextlib import suppress
from typing import Any

import yaml

from nodeagent.cli import render
from nodeagent.config.schema import Config
from nodeagent.kube import kubeapi, kubelet
from nodeagent.kube.kubeconfig import Unreachable
from nodeagent.kube.plugins import COMPUTE_DOMAINS, DRA_DRIVER, Plugin
from nodeagent.model import terminal
from nodeagent.model.errors import Failure
from nodeagent.operations import inputs
from nodeagent.system import files

_ACCOUNT = "nodeagent-compute-domains"
_RBAC = "rbac.authorization.k8s.io"
_READ = ["get", "list", "watch"]
_CLASSES: dict[str, tuple[Plugin, dict[str, object]]] = {
    "gpu.nvidia.com": (DRA_DRIVER, {"type": "gpu"}),
    "mig.nvidia.com": (DRA_DRIVER, {"type": "mig"}),
    "compute-domain-daemon.nvidia.com": (COMPUTE_DOMAINS, {"type": "daemon"}),
    "compute-domain-default-channel.nvidia.com": (COMPUTE_DOMAINS, {"type": "channel", "id": 0}),
}
_CLUSTER_RIGHTS = {
    ("resource.nvidia.com", "computedomains"): _READ,
    ("resource.k8s.io", "resourceclaims"): _READ,
    ("resource.k8s.io", "resourceslices"): [*_READ, "create", "update", "delete"],
    ("", "nodes"): [*_READ, "update", "patch"],
    ("", "pods"): _READ,
}
_NAMESPACE_RIGHTS = {("resource.nvidia.com", "computedomaincliques"): ["get"]}


def _object(api: str, kind: str, name: str, namespace: str = "", **rest: object) -> dict[str, Any]:
    metadata = {"name": name} | ({"namespace": namespace} if namespace else {})
    return {"apiVersion": api, "kind": kind, "metadata": metadata, **rest}


def _classes(version: str) -> list[dict[str, Any]]:
    objects = []
    for name, (plugin, attributes) in _CLASSES.items():
        tests = [
            f"device.attributes[{plugin.driver!r}].{key} == {value!r}" for key, value in attributes.items()
        ]
        expression = " && ".join([f"device.driver == {plugin.driver!r}", *tests])
        spec = {"selectors": [{"cel": {"expression": expression}}]}
        objects.append(_object(f"resource.k8s.io/{version}", "DeviceClass", name, spec=spec))
    return objects


def _account(namespace: str) -> list[dict[str, Any]]:
    objects = [_object("v1", "Namespace", namespace), _object("v1", "ServiceAccount", _ACCOUNT, namespace)]
    for kind, scope, rights in (("ClusterRole", "", _CLUSTER_RIGHTS), ("Role", namespace, _NAMESPACE_RIGHTS)):
        rules = [
            {"apiGroups": [g], "resources": [r], "verbs": list(verbs)} for (g, r), verbs in rights.items()
        ]
        subjects = [{"kind": "ServiceAccount", "name": _ACCOUNT, "namespace": namespace}]
        role = {"apiGroup": _RBAC, "kind": kind, "name": _ACCOUNT}
        objects.append(_object(f"{_RBAC}/v1", kind, _ACCOUNT, scope, rules=rules))
        objects.append(
            _object(f"{_RBAC}/v1", f"{kind}Binding", _ACCOUNT, scope, subjects=subjects, roleRef=role)
        )
    return objects


def _served(config: Config) -> str | None:
    with suppress(Unreachable, Failure):
        return kubeapi.resource_version(kubelet.require().kubeconfig(config.kubelet))
    return None


def run(options: Namespace) -> int:
    config = inputs.configuration(options.config, files.ROOT)
    version = options.api_version or _served(config) or kubeapi.RESOURCE_VERSIONS[0]
    objects, domains = _classes(version), config.dra_driver.compute_domains
    if domains.enabled or options.compute_domains:
        objects += _account(domains.namespace)
    else:
        terminal.say("compute domains are off, so their account is left out; --compute-domains adds it")
    text = yaml.safe_dump_all(objects, explicit_start=True, sort_keys=False, width=1000)
    render.report(options.output, {"apiVersion": "v1", "kind": "List", "items": objects}, [text.rstrip()])
    return 0
