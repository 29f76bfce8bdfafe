"""What the node tells the cluster, and AKS's own inputs."""

import json
import re

from tests.scenarios.operator import PLUGIN_UNIT, T4

EVENTS = "/var/log/azure/Microsoft.Azure.Extensions.CustomScript/events"
MARKER = "/opt/azure/containers/managed-gpu-experience.enabled"
REFUSALS = {
    "label": ("nodes", "UPDATE", "!('kubernetes.azure.com/dcgm-exporter' in object.metadata.labels)"),
    "event": ("events", "CREATE", "object.source.component != 'nodeagent'"),
}


def requests(node):
    entries = map(json.loads, node.read("/var/log/lab/audit.json").splitlines())
    return [entry["verb"] for entry in entries if entry["userAgent"].startswith("nodeagent/")]


def reasons(node):
    events = json.loads(node.out("kubectl get events --field-selector source=nodeagent -o json"))["items"]
    return sorted((event["type"], event["reason"]) for event in events)


def refuse(node, name):
    """Has the API server's own admission refuse AKS's label, or the agent's Events."""
    resource, operation, allowed = REFUSALS[name]
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": [operation], "resources": [resource]}
    specs = {
        "ValidatingAdmissionPolicy": {
            "matchConstraints": {"resourceRules": [rule]},
            "validations": [{"expression": allowed}],
        },
        "ValidatingAdmissionPolicyBinding": {"policyName": name, "validationActions": ["Deny"]},
    }
    for kind, spec in specs.items():
        document = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "spec": spec}
        node.write("/root/policy.json", json.dumps(document | {"metadata": {"name": name}}))
        node.run("kubectl apply -f /root/policy.json")


def a_refused_label_or_event_silences_nothing_else_and_is_sent_once_it_is_allowed(node):
    refuse(node, "event")
    refuse(node, "label")
    label = f"kubectl label node {node.hostname} kubernetes.azure.com/dcgm-exporter=x --dry-run=server"
    node.until(f"{label} 2>&1 | grep denied")

    node.start({"aks": {"enabled": True}, "devicePlugin": {"enabled": True}})

    node.has_condition("GpusAdvertised")
    node.has_label("nvidia.com/gpu.product", "Tesla-T4")
    both = "E247 the label kubernetes.azure.com/dcgm-exporter: .*; the Event: "
    node.until_status(lambda status: re.search(both, str(status["warnings"])))
    node.run("kubectl delete validatingadmissionpolicybinding event")
    node.until(f"kubectl describe node {node.hostname} | grep 'GpusAdvertised .* nodeagent'")
    node.run("kubectl delete validatingadmissionpolicybinding label")
    node.has_label("kubernetes.azure.com/dcgm-exporter", "enabled")
    node.until_status(lambda status: "E247" not in str(status["warnings"]))
    assert reasons(node) == [("Normal", "GpusAdvertised")]


def a_ready_node_has_its_labels_and_is_silent(node):
    assert node.has_condition("GpusAdvertised")["status"] == "True"
    labels = node.has_label("nvidia.com/gpu.product", "Tesla-T4")
    assert (labels["nvidia.com/gpu.family"], labels["nvidia.com/gpu.memory"]) == ("turing", "15360")
    sent = requests(node)
    node.start()
    node.run("sleep 11")
    assert (requests(node), "create" in sent) == (sent, True)


def the_condition_and_events_follow_the_state(node):
    node.fault("plugin")
    node.run(f"systemctl stop {PLUGIN_UNIT}")
    assert node.has_condition("DevicePluginFailed")["message"].startswith("E86 device-plugin-failed: ")
    node.run("systemctl stop nodeagent")
    assert node.has_condition("AgentStopped")["status"] == "Unknown"
    assert reasons(node) == [("Normal", "GpusAdvertised"), ("Warning", "DevicePluginFailed")]


def test_labels_the_condition_and_events_reach_the_cluster(boot):
    node = boot(T4, control_plane=True, baked=True)

    a_refused_label_or_event_silences_nothing_else_and_is_sent_once_it_is_allowed(node)
    a_ready_node_has_its_labels_and_is_silent(node)
    the_condition_and_events_follow_the_state(node)


def test_beside_the_gpu_operator_only_the_hosts_part_is_supplied(boot):
    node = boot(T4, control_plane=True)
    off = {"enabled": False}

    node.start({"devicePlugin": off, "toolkit": off, "cluster": {"labels": False}})

    assert node.calls("containerd") == ["containerd"]
    assert node.version_of("nvidia-container-toolkit") + node.version_of(PLUGIN_UNIT) == ""
    assert "T4" in node.run("chroot / /usr/bin/nvidia-smi -L").stdout
    node.has_condition("InProgress")
    assert [key for key in node.object()["metadata"]["labels"] if "nvidia" in key] == []


def test_the_cse_variables_and_the_managed_tag_give_what_agentbaker_gives(boot):
    node = boot(
        T4,
        tags={"EnableManagedGPUExperience": "True", "NeverSkipGpuDriverInstall": "true"},
        control_plane=True,
    )
    node.run("systemctl stop kube-apiserver")  # That holds nothing up, and the API server hears later.

    node.run("GPU_NODE=true ENABLE_MANAGED_GPU=false nodeagent start --from-cse-env")

    assert node.becomes("ready")["allocator"] == "device-plugin"
    node.run("systemctl start kube-apiserver")
    assert node.has_condition("GpusAdvertised")
    node.has_label("kubernetes.azure.com/dcgm-exporter", "enabled")
    node.until(f"test -e {MARKER} && grep -r start.nvidia-dcgm-exporter {EVENTS}")
    events = [json.loads(line) for line in node.out(f"cat {EVENTS}/*.json").splitlines()]
    assert "AKS.CSE.start.nvidia-device-plugin" in [event["TaskName"] for event in events]
    assert all(len(e["Timestamp"]) == 23 and e["Timestamp"] <= e["OperationId"] for e in events)

    node.fault("imds", "down")
    node.reboot()
    assert node.becomes("ready")["allocator"] == "device-plugin"
    node.has_condition("GpusAdvertised")

    node.run("GPU_NODE=false nodeagent start --from-cse-env")
    node.until("! kubectl get nodes -o json | grep -e GPUReady -e gpu.product")


def test_the_skip_tag_leaves_the_machine_alone(boot):
    node = boot(T4, kubernetes=False, tags={"SkipGpuDriverInstall": "true"})

    assert "the tag SkipGpuDriverInstall is true" in node.run("nodeagent start").stdout

    assert (node.status()["state"], node.calls("archive")) == ("no-gpu", [])
    assert node.out("ls /etc/modprobe.d/nodeagent*") == ""
