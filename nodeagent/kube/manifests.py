"""Objects for the cluster, as `nodeagent manifests` prints them."""

from typing import Any

from nodeagent.kube.plugins import Plugin

KubernetesObject = dict[str, Any]


def manifest(api: str, kind: str, name: str, namespace: str = "", **rest: object) -> KubernetesObject:
    metadata = {"name": name}
    if namespace:
        metadata["namespace"] = namespace
    return {"apiVersion": api, "kind": kind, "metadata": metadata, **rest}


def device_class(version: str, name: str, plugin: Plugin, **attributes: object) -> KubernetesObject:
    """The class of that plugin's devices which have these attributes."""
    tests = [f"device.attributes[{plugin.driver!r}].{key} == {value!r}" for key, value in attributes.items()]
    expression = " && ".join([f"device.driver == {plugin.driver!r}", *tests])
    spec = {"selectors": [{"cel": {"expression": expression}}]}
    return manifest(f"resource.k8s.io/{version}", "DeviceClass", name, spec=spec)
