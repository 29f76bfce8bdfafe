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


def _role_and_binding(
    kind: str, scope: str, rights: dict[tuple[str, str], list[str]], account_namespace: str
) -> list[KubernetesObject]:
    """A Role or ClusterRole, bound to the account. `scope` is its namespace, and empty for the cluster."""
    rules = [
        {"apiGroups": [group], "resources": [resource], "verbs": list(verbs)}
        for (group, resource), verbs in rights.items()
    ]
    subjects = [{"kind": "ServiceAccount", "name": _ACCOUNT, "namespace": account_namespace}]
    role = {"apiGroup": _RBAC, "kind": kind, "name": _ACCOUNT}
    return [
        manifest(f"{_RBAC}/v1", kind, _ACCOUNT, scope, rules=rules),
        manifest(f"{_RBAC}/v1", f"{kind}Binding", _ACCOUNT, scope, subjects=subjects, roleRef=role),
    ]


def _account(namespace: str) -> list[KubernetesObject]:
    return [
        manifest("v1", "Namespace", namespace),
        manifest("v1", "ServiceAccount", _ACCOUNT, namespace),
        *_role_and_binding("ClusterRole", "", _CLUSTER_RIGHTS, namespace),
        *_role_and_binding("Role", namespace, _NAMESPACE_RIGHTS, namespace),
    ]


def manifests(config: Config, version: str) -> list[KubernetesObject]:
    """The DeviceClasses, and the plugin's account.

    The account has wide rights, so it comes only where compute domains are on.
    """
    objects = [
        device_class(version, "compute-domain-daemon.nvidia.com", COMPUTE_DOMAINS, type="daemon"),
        device_class(
            version, "compute-domain-default-channel.nvidia.com", COMPUTE_DOMAINS, type="channel", id=0
        ),
    ]
    domains = config.dra_driver.compute_domains
    if domains.enabled:
        objects += _account(domains.namespace)
    return objects
