"""A fault at each step gives that step's number, and the daemon recovers once it is lifted."""

import json

import pytest

from nodeagent.model.errors import Cause
from tests.scenarios.operator import DRA, ND_A100, T4

SHORT = {"timeouts": {"fabricSeconds": 2, "allocatorSeconds": 3, "nvmlSeconds": 6}}


def assert_reported(node, document, step, cause, evidence):
    """In the exit status (which `start` has checked), in `status`, and in the journal with its remedy."""
    status = node.status()
    assert document["error"]["name"] == status["error"]["name"] == cause.label
    assert evidence in document["error"]["message"]
    assert status["state"] == "failed"
    assert [entry["id"] for entry in status["steps"] if entry["state"] == "failed"] == [step]
    entry = json.loads(node.journal(f"NODEAGENT_CODE={cause.code} -n1 -o json"))
    assert (entry["PRIORITY"], entry["NODEAGENT_STEP"], entry["SYSLOG_IDENTIFIER"]) == (
        "3",
        step,
        "nodeagent",
    )
    explained = node.journal(f"-x NODEAGENT_CODE={cause.code} -n1").replace("░", "").replace("\n-- ", " ")
    assert cause.remedy in " ".join(explained.split())


# In the order in which a bring-up meets them: the fault and its value, the step, the cause and its evidence.
INSTALLING = [
    ("initramfs", "", "nouveau", Cause.NOUVEAU_NOT_BLOCKED, "update-initramfs failed"),
    ("key-download", "", "driver-packages", Cause.DOWNLOAD_FAILED, "HTTP 404"),
    ("key", "", "driver-packages", Cause.UNTRUSTED_KEY, "the pinned fingerprint is"),
    ("index", "", "driver-packages", Cause.PACKAGE_INDEX_FAILED, "404"),
    ("download", "", "driver-packages", Cause.DOWNLOAD_FAILED, "404"),
    ("dkms", "", "driver-packages", Cause.PACKAGE_INSTALL_FAILED, "Bad return status for module build"),
    ("postinst", "nvidia-device-plugin", "allocator-package", Cause.PACKAGE_INSTALL_FAILED, "device-plugin"),
    ("plugin", "", "device-plugin", Cause.DEVICE_PLUGIN_FAILED, "(exit-code 1): "),
]
LOADING = [
    ("modprobe", "", "kernel-modules", Cause.DRIVER_LOAD_FAILED, "the kernel says: NVRM"),
    ("device-nodes", "", "device-nodes", Cause.DEVICE_NODES_FAILED, "nvidia"),
    ("persistenced", "", "persistence", Cause.UNIT_START_FAILED, "nvidia-persistenced"),
    ("nvml-error", 15, "persistence", Cause.NVML_FAILED, "returned 15"),
    ("nvml-hang", "", "persistence", Cause.NVML_HUNG, "was killed"),
    ("nvml-error", 14, "persistence", Cause.CORRUPT_INFOROM, "returned 14"),
    ("fabricmanager", "", "fabric", Cause.FABRIC_MANAGER_FAILED, "failed to configure the NVSwitches"),
    ("fabric-stuck", "", "fabric", Cause.FABRIC_NOT_READY, "8 of 8 GPUs have not joined"),
    ("cuinit", 802, "cuda", Cause.CUDA_INIT_FAILED, "802"),
    ("cdi", "", "cdi", Cause.CDI_FAILED, "failed"),
]
SERVING = [
    ("containerd", "", "containerd", Cause.CONTAINERD_FAILED, "with its old configuration"),
    ("plugin-silent", "", "device-plugin", Cause.DEVICE_PLUGIN_FAILED, "runs, but kubelet has no devices"),
]
DRA_EXITS = [("dra", "", "dra-driver", Cause.DRA_DRIVER_FAILED, "(exit-code 1): ")]
DRA_IS_SILENT = [
    ("dra-silent", "", "dra-driver", Cause.DRA_DRIVER_FAILED, "runs, but kubelet has no devices")
]


@pytest.mark.parametrize(
    ("faults", "config"),
    [(INSTALLING, {}), (LOADING, SHORT), (SERVING, SHORT), (DRA_EXITS, DRA), (DRA_IS_SILENT, SHORT | DRA)],
    ids=["installing", "loading", "serving", "dra", "dra-silent"],
)
def test_each_permanent_fault_is_reported_without_a_retry_and_passes_unaided(boot, faults, config):
    # containerd 2 needs no edit, so it could not fail for one.
    node = boot(
        baked=faults not in (INSTALLING, LOADING),
        control_plane="draDriver" in config,
        containerd=1 if faults is SERVING else 2,
    )
    pids, standing = node.pids("kubelet"), None

    for fault, value, step, cause, evidence in faults:
        node.fault(fault, value)
        if standing:
            node.lift(standing)
            node.until(f"nodeagent status | grep '✗.* E{cause.code} ' | grep -F '{evidence}'", 120)
        assert_reported(node, node.start(config, code=cause.code), step, cause, evidence)
        pids, standing = node.pids("nodeagent") | pids, fault

    assert node.journal("-u nodeagent -o cat -g retrying | grep -v ^vm-size") == ""
    node.lift(standing)
    assert node.becomes("ready")["error"] is None
    assert node.pids(*pids) == pids


def test_no_gpu_where_the_size_promises_one_is_an_error_that_passes_when_it_appears(boot):
    node = boot(T4, gpus=0, baked=True)

    document = node.start({"timeouts": {"gpuSeconds": 1}}, code=40)

    assert_reported(node, document, "gpus", Cause.GPUS_MISSING, "has none")
    node.run("lab gpus 1")
    assert node.becomes("ready")["gpus"]["advertised"] == 1


def test_a_failed_kubelet_is_reported_and_never_restarted(boot):
    node = boot(T4, kubelet=False, baked=True)
    node.write("/etc/systemd/system/kubelet.service.d/x.conf", "[Service]\nRestart=no\nExecStartPre=false\n")
    node.run("systemctl daemon-reload; systemctl start kubelet", check=False)

    document = node.start(None, "--wait=ready", code=34)

    assert_reported(node, document, "kubelet", Cause.KUBELET_DOWN, "kubelet.service is not running")
    node.run(
        "rm /etc/systemd/system/kubelet.service.d/x.conf; systemctl daemon-reload; systemctl start kubelet"
    )
    assert node.becomes("ready")


def test_dra_on_a_cluster_that_does_not_serve_it_leaves_the_old_allocator_running(boot):
    node = boot(T4, dra_api=False, control_plane=True, baked=True)
    node.start()
    plugin = node.pids("nvidia-device-plugin")

    document = node.start(DRA, code=97)

    status = node.becomes("ready")
    assert (status["pendingChange"]["step"], status["pendingChange"]["error"]) == (
        "dra-api",
        document["error"],
    )
    assert (status["gpus"]["advertised"], node.pids(*plugin)) == (1, plugin)


def a_broken_fabric_on_a100_is_caught_by_cuinit_alone(node):
    node.fault("fabric-stuck")

    assert "802" in node.refused(SHORT, code=82)

    steps = {step["id"]: step["state"] for step in node.status()["steps"]}
    assert (steps["fabric"], steps["containerd"]) == ("done", "pending")
    node.lift("fabric-stuck")
    assert node.becomes("waiting: waiting for kubelet")


def cuinit_is_tried_again_when_fabric_manager_has_been_restarted(node):
    node.fault("cuinit", 999)

    node.run("systemctl restart nvidia-fabricmanager")

    assert node.becomes("failed")["error"]["code"] == 82


def test_on_a100_cuinit_is_the_proof_of_the_fabric(boot):
    node = boot(ND_A100, kubernetes=False)

    a_broken_fabric_on_a100_is_caught_by_cuinit_alone(node)
    cuinit_is_tried_again_when_fabric_manager_has_been_restarted(node)


def test_a_fabric_that_trains_slowly_on_a100_is_no_failure(boot):
    node = boot(ND_A100, kubernetes=False, baked=True)
    node.fault("fabric-stuck")
    node.start(None, "--wait=none")
    node.until("[ $(grep -c ^cuInit /var/log/lab/calls) -gt 1 ]")

    node.lift("fabric-stuck")

    node.run("nodeagent wait --for driver --timeout 90")
    assert node.journal("-u nodeagent -p err") == ""
