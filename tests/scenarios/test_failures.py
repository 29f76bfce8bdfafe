"""A fault at each step gives that step's number, and the daemon recovers once it is lifted."""

import json

import pytest

from nodeagent.model.errors import Cause
from tests.scenarios.operator import DRA, DRA_UNIT, H100, T4

SHORT = {"timeouts": {"fabricSeconds": 2, "allocatorSeconds": 3, "nvmlSeconds": 6}}
TIME_TO_EXIT = {"timeouts": {"allocatorSeconds": 10}}  # A shorter limit could end before a plugin exits.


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
    ("cdi", "", "cdi", Cause.CDI_FAILED, "failed"),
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
    ("containerd", "", "containerd", Cause.CONTAINERD_FAILED, "with its old configuration"),
    ("plugin-silent", "", "device-plugin", Cause.DEVICE_PLUGIN_FAILED, "runs, but kubelet has no devices"),
]
SERVING_DRA = [
    ("postinst", DRA_UNIT, "allocator-package", Cause.PACKAGE_INSTALL_FAILED, DRA_UNIT),
    ("dra", "", "dra-driver", Cause.DRA_DRIVER_FAILED, "(exit-code 1): "),
    ("dra-silent", "", "dra-driver", Cause.DRA_DRIVER_FAILED, "runs, but kubelet has no devices"),
]


def meets(node, cause, evidence):
    def has_failed(step):
        error = step["error"]
        return step["state"] == "failed" and error["code"] == cause.code and evidence in error["message"]

    node.until_status(lambda status: any(map(has_failed, status["steps"])), 120)


@pytest.mark.long
@pytest.mark.parametrize(
    ("faults", "config", "machine"),
    [
        (INSTALLING, {}, {"sku": T4}),
        # containerd 2 needs no edit, so it could not fail for one.
        (LOADING, SHORT, {"sku": H100, "containerd": 1}),
        (SERVING_DRA, DRA | TIME_TO_EXIT, {"sku": T4, "baked": True, "control_plane": True}),
    ],
    ids=["installing", "loading", "dra"],
)
def test_each_permanent_fault_is_reported_without_a_retry_and_passes_unaided(boot, faults, config, machine):
    node = boot(**machine)
    pids, standing = node.pids("kubelet"), None

    for fault, value, step, cause, evidence in faults:
        node.fault(fault, value)
        if standing:
            node.lift(standing)
            meets(node, cause, evidence)
        assert_reported(node, node.start(config, code=cause.code), step, cause, evidence)
        pids, standing = node.pids("nodeagent") | pids, fault

    assert node.journal("-u nodeagent -o cat -g retrying | grep -v ^vm-size") == ""
    node.lift(standing)
    assert node.becomes("ready")["error"] is None
    assert node.pids(*pids) == pids


def no_gpu_where_the_size_promises_one_is_an_error(node):
    document = node.start({"timeouts": {"gpuSeconds": 1}}, code=40)

    assert_reported(node, document, "gpus", Cause.GPUS_MISSING, "has none")
    node.run("lab gpus 1")
    node.becomes("waiting: waiting for kubelet")


def a_failed_kubelet_is_reported_and_never_restarted(node):
    drop_in = "/etc/systemd/system/kubelet.service.d/x.conf"
    node.write(drop_in, "[Service]\nRestart=no\nExecStartPre=false\n")
    node.run("systemctl daemon-reload; systemctl start kubelet", check=False)

    document = node.start(None, "--wait=ready", code=34)

    assert_reported(node, document, "kubelet", Cause.KUBELET_DOWN, "kubelet.service is not running")
    node.run(f"rm {drop_in}; systemctl daemon-reload; systemctl start kubelet")


def test_a_missing_gpu_and_a_failed_kubelet_are_errors_that_pass_when_they_come(boot):
    node = boot(T4, gpus=0, kubelet=False, baked=True)

    no_gpu_where_the_size_promises_one_is_an_error(node)
    a_failed_kubelet_is_reported_and_never_restarted(node)

    assert node.becomes("ready")["gpus"]["advertised"] == 1
