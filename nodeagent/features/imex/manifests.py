"""The cluster's objects for compute domains: two DeviceClasses, and the plugin's account."""

from nodeagent.config.schema import Config
from nodeagent.features.imex.compute_domains import COMPUTE_DOMAINS
from nodeagent.kube.manifests import KubernetesObject, device_class, manifest

_ACCOUNT = "nodeagent-compute-domains"
_RBAC = "rbac.authorization.k8s.io"
_READ = ["get", "list", "watch"]
_CLUSTER_RIGHTS = {
    ("resource.nvidia.com", "computedomains"): _READ,
    ("resource.k8s.io", "resourceclaims"): _READ,
    ("resource.k8s.io", "resourceslices"): [*_READ, "create", "update", "delete"],
    ("", "nodes"): [*_READ, "update", "patch"],
    ("", "pods"): _READ,
}
_NAMESPACE_RIGHTS = {("resource.nvidia.com", "computedomaincliques"): ["get"]}


def _account(namespace: str) -> list[KubernetesObject]:
    objects = [manifest("v1", "Namespace", namespace), manifest("v1", "ServiceAccount", _ACCOUNT, namespace)]
    for kind, scope, rights in (("ClusterRole", "", _CLUSTER_RIGHTS), ("Role", namespace, _NAMESPACE_RIGHTS)):
        rules = [
            {"apiGroups": [g], "resources": [r], "verbs": list(verbs)} for (g, r), verbs in rights.items()
        ]
        subjects = [{"kind": "ServiceAccount", "name": _ACCOUNT, "namespace": namespace}]
        role = {"apiGroup": _RBAC, "kind": kind, "name": _ACCOUNT}
        objects.append(manifest(f"{_RBAC}/v1", kind, _ACCOUNT, scope, rules=rules))
        objects.append(
            manifest(f"{_RBAC}/v1", f"{kind}Binding", _ACCOUNT, scope, subjects=subjects, roleRef=role)
        )
    return objects


def manifests(config: Config, version: str) -> list[KubernetesObject]:
    """The account has wide rights, so it comes only where compute domains are on."""
    objects = [
        device_class(version, "compute-domain-daemon.nvidia.com", COMPUTE_DOMAINS, type="daemon"),
        device_class(
            version, "compute-domain-default-channel.nvidia.com", COMPUTE_DOMAINS, type="channel", id=0
        ),
    ]
    domains = config.dra_driver.compute_domains
    return objects + _account(domains.namespace) if domains.enabled else objects
