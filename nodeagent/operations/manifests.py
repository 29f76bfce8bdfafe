"""The objects that the cluster needs for DRA."""

from contextlib import suppress

from nodeagent.config.schema import Config
from nodeagent.kube import kubeapi, kubelet
from nodeagent.kube.kubeconfig import Unreachable
from nodeagent.kube.manifests import KubernetesObject, device_class
from nodeagent.kube.plugins import DRA_DRIVER
from nodeagent.model.errors import Failure
from nodeagent.plan.features import FEATURES


def _served_version(config: Config) -> str | None:
    with suppress(Unreachable, Failure):
        return kubeapi.resource_version(kubelet.require().kubeconfig(config.kubelet))
    return None


def objects(config: Config, version: str | None) -> list[KubernetesObject]:
    """The GPUs' DeviceClass, and the objects that the features need.

    They are for `version` of resource.k8s.io, or else the one that this node's cluster serves, or else v1.
    """
    version = version or _served_version(config) or kubeapi.RESOURCE_VERSIONS[0]
    found = [device_class(version, "gpu.nvidia.com", DRA_DRIVER, type="gpu")]
    for feature in FEATURES:
        if feature.manifests:
            found += feature.manifests(config, version)
    return found
