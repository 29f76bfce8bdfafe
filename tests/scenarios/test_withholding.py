"""One faulty GPU is kept from pods, and the others go on serving. tests/allocators/ has the decisions."""

import json
import re

import pytest

from tests.scenarios.operator import API, DRA, DRA_UNIT, H100, NC_A100, PLUGIN_UNIT

CLEAR = "nodeagent resume --clear-faults"
SITE_DROP_IN = f"/etc/systemd/system/{PLUGIN_UNIT}.service.d/99-site.conf"
SLICES = f"{API} /apis/resource.k8s.io/v1/resourceslices"


def address(index):
    return f"000{index + 1}:00:00.0"


def serves(node, count, error, index):
    """Waits until the node offers `count` GPUs, and names the fault of the GPU with that index."""

    def holds(status):
        found = status["error"] or {}
        is_named = found.get("name") == error and f"withheld: {address(index)}" in found["message"]
        has_settled = all(step["state"] not in ("pending", "running", "waiting") for step in status["steps"])
        return (
            is_named
            and has_settled
            and (status["state"], status["gpus"]["advertised"]) == ("degraded", count)
        )

    node.until_status(holds)


def serves_all(node, count=8):
    assert node.becomes("ready")["gpus"]["advertised"] == count
    assert node.out("ls /run/systemd/system/*/*withheld* /run/nodeagent-* /run/nodeagent/hidden*") == ""


def hold(node, name, claimed=None):
    """Leaves a pod running, and returns the index of its GPU. Under DRA, `claimed` chooses that index."""
    manifest = node.read(f"/usr/share/lab/{'gpu' if claimed is None else 'claim'}.yaml").replace(
        "@NAME@", name
    )
    manifest = re.sub("command: .*", 'command: [sh, -c, "ls /dev/nvidia?; exec sleep 600"]', manifest)
    choice = f"device.attributes['gpu.nvidia.com'].uuid.endsWith('{claimed}')"
    selectors = json.dumps([{"cel": {"expression": choice}}])
    manifest = re.sub("( *)deviceClassName: .*", rf"\g<0>\n\1selectors: {selectors}", manifest)
    node.run("kubectl apply --validate=false -f -", input=manifest)
    node.until_object(f"namespaces/default/pods/{name}", lambda pod: pod["status"]["phase"] == "Running")
    return int(node.until(f"grep -ho 'nvidia[0-9]' /var/log/pods/default_{name}_*/*/0.log").stdout[6])


def is_undisturbed(node, name):
    pod = json.loads(node.out(f"{API} /api/v1/namespaces/default/pods/{name}"))
    return pod["status"]["phase"] == "Running" and pod["status"]["containerStatuses"][0]["restartCount"] == 0


def events_of(node, name):
    events = json.loads(node.out(f"{API} /api/v1/namespaces/default/events"))["items"]
    ours = [event for event in events if event.get("source", {}).get("component") == "nodeagent"]
    return [event["reason"] for event in ours if event["involvedObject"]["name"] == name]


def is_told(node, name, words):
    node.until(f"kubectl describe pod {name} | grep 'nodeagent .*{words}'")


def delete(node, *names):
    """Unlike a forced deletion, this ends only once kubelet has given the pods' devices back."""
    node.run(f"kubectl delete pod {' '.join(names)} --grace-period=1 --timeout=60s")


def gpus_of_pod_with(node, count):
    """The indices of the GPUs that a new pod gets when it asks for `count`."""
    edits = f"s/@NAME@/wide/; s|nvidia.com/gpu: 1|nvidia.com/gpu: {count}|"
    node.run(f"sed '{edits}' /usr/share/lab/gpu.yaml | kubectl apply --validate=false -f -")
    has_ended = node.until_object(
        "namespaces/default/pods/wide", lambda pod: pod["status"]["phase"] in ("Succeeded", "Failed")
    )
    assert has_ended["status"]["phase"] == "Succeeded", has_ended["status"]
    log = node.out("cat /var/log/pods/default_wide_*/*/0.log")
    delete(node, "wide")
    node.run("rm -rf /var/log/pods/default_wide_*")
    return {int(index) for index in re.findall(r"/dev/nvidia([0-9])$", log, re.M)}


def published(node):
    slices = json.loads(node.out(SLICES))["items"]
    return {device["name"] for each in slices for device in each["spec"].get("devices") or []}


def xid_79_costs_one_gpu_and_tells_only_its_pod(node):
    good, bad = hold(node, "good"), hold(node, "bad")

    node.run(f"lab xid 79 {bad}")

    serves(node, 7, "gpu-lost", bad)
    node.has_allocatable(7)
    is_told(node, "bad", f"{address(bad)}: Xid 79")
    node.run("systemctl restart nodeagent")
    serves(node, 7, "gpu-lost", bad)
    assert (events_of(node, "bad"), events_of(node, "good")) == (["GpuLost"], [])
    delete(node, "bad")
    assert gpus_of_pod_with(node, 6) == set(range(8)) - {good, bad}
    return bad


def the_gpu_stays_out_across_restarts_even_while_the_agent_is_down(node, bad):
    node.run("systemctl stop nodeagent")
    for unit in (PLUGIN_UNIT, "kubelet"):
        node.run(f"touch /run/before; systemctl restart {unit}")
        # kubelet writes its checkpoint when it has a plugin's list of devices.
        node.until(
            "cd /var/lib/kubelet/device-plugins; test nvidia-gpu.sock -nt /run/before"
            " -a kubelet_internal_checkpoint -nt nvidia-gpu.sock"
        )
    node.until("kubectl logs good")  # Until kubelet has its pods again, it frees no ended pod's GPUs.
    assert bad not in gpus_of_pod_with(node, 6)
    node.has_allocatable(7)
    plugin = node.pids(PLUGIN_UNIT)

    node.run("systemctl start nodeagent")

    serves(node, 7, "gpu-lost", bad)
    assert (node.pids(PLUGIN_UNIT), is_undisturbed(node, "good")) == (plugin, True)
    delete(node, "good")
    node.run(CLEAR)
    serves_all(node)


def a_gpu_that_has_left_the_bus_holds_no_restart_up(node):
    node.run("lab gpus 7")
    serves(node, 7, "gpus-missing", 7)

    node.run(f"systemctl stop nodeagent {PLUGIN_UNIT}; systemctl restart kubelet; systemctl start nodeagent")

    serves(node, 7, "gpus-missing", 7)
    assert "H100" in node.run_gpu_pod()
    node.run("lab gpus 8")
    serves_all(node)


def a_gpu_that_nvml_has_lost_takes_only_its_own_time_slices(node):
    node.start({"devicePlugin": {"timeSlicing": {"replicas": 2}}})

    node.fault("gpu-lost")

    serves(node, 7, "gpu-lost", 0)
    node.has_allocatable(14)
    assert gpus_of_pod_with(node, 14) == set(range(1, 8))
    node.lift("gpu-lost")
    serves_all(node)


def a_plugin_from_which_the_gpu_cannot_be_hidden_is_stopped(node):
    node.write(SITE_DROP_IN, "[Service]\nInaccessiblePaths=\n")

    node.run("systemctl daemon-reload; lab fault remap-pending")

    status = node.until_status(lambda now: "could not be hidden" in str(now["error"]))
    assert (status["error"]["name"], node.show(PLUGIN_UNIT, "ActiveState")) == ("gpu-needs-reset", "inactive")
    node.run(f"rm {SITE_DROP_IN}; systemctl daemon-reload; lab lift remap-pending")
    serves_all(node)


@pytest.mark.long
def test_the_device_plugin_goes_on_with_seven_gpus(boot):
    node = boot(H100, control_plane=True, baked=True)
    node.start()

    bad = xid_79_costs_one_gpu_and_tells_only_its_pod(node)
    the_gpu_stays_out_across_restarts_even_while_the_agent_is_down(node, bad)
    a_gpu_that_has_left_the_bus_holds_no_restart_up(node)
    a_gpu_that_nvml_has_lost_takes_only_its_own_time_slices(node)
    a_plugin_from_which_the_gpu_cannot_be_hidden_is_stopped(node)


def a_lost_gpu_leaves_the_slice_and_its_pod_can_be_deleted(node):
    assert (hold(node, "bad", claimed=0), hold(node, "good", claimed=1)) == (0, 1)

    node.run("lab fault gpu-lost; lab xid 79 0")

    serves(node, 7, "gpu-lost", 0)
    assert published(node) == {f"gpu-{index}" for index in range(1, 8)}
    is_told(node, "bad", address(0))
    node.run("systemctl restart kubelet nodeagent")
    serves(node, 7, "gpu-lost", 0)
    delete(node, "bad")
    assert hold(node, "new", claimed=2) == 2
    assert (is_undisturbed(node, "good"), events_of(node, "good")) == (True, [])


def with_no_gpu_left_the_dra_driver_still_lets_pods_end(node):
    node.run("lab kmsg 'nvidia-nvswitch0: SXid (PCI:0061:00:00.0): 20034, Fatal, Link 30 LTSSM Fault Up'")

    node.until_status(lambda now: "every GPU is withheld" in str(now["error"]))
    delete(node, "good", "new")
    assert (published(node), node.show(DRA_UNIT, "ActiveState")) == (set(), "active")
    node.run(f"lab lift gpu-lost; {CLEAR}")
    serves_all(node)


@pytest.mark.long
def test_the_dra_driver_goes_on_with_seven_gpus(boot):
    node = boot(H100, control_plane=True, baked=True)
    node.start(DRA)

    a_lost_gpu_leaves_the_slice_and_its_pod_can_be_deleted(node)
    with_no_gpu_left_the_dra_driver_still_lets_pods_end(node)


def slices_in_kubelet(node):
    """The indices of the GPUs whose slices a plugin has last registered."""
    checkpoint = json.loads(node.read("/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"))
    devices = checkpoint["Data"]["RegisteredDevices"]
    return {name: sorted(int(uuid[-1]) for uuid in uuids) for name, uuids in devices.items() if uuids}


def a_node_that_boots_with_a_lost_gpu_slices_and_serves_the_rest(node):
    node.fault("gpu-lost")

    node.reboot()

    serves(node, 3, "gpu-lost", 0)
    assert slices_in_kubelet(node) == {"nvidia.com/gpu": [1, 1, 2, 2, 3, 3]}
    assert "MIG 3g" in node.run_gpu_pod()
    node.lift("gpu-lost")
    node.until_status(lambda now: now["state"] == "ready" and now["gpus"]["advertised"] == 4)


def an_xid_takes_every_slice_of_its_gpu(node):
    node.run("lab xid 48 2")

    serves(node, 3, "gpu-needs-reset", 2)
    assert slices_in_kubelet(node) == {"nvidia.com/gpu": [0, 0, 1, 1, 3, 3]}


def a_gpu_that_is_unfit_at_boot_is_never_offered(node):
    node.fault("sram")

    node.reboot()

    serves(node, 3, "unfit", 0)
    assert slices_in_kubelet(node) == {"nvidia.com/gpu": [1, 1, 2, 2, 3, 3]}
    assert node.journal(f"-b -u {PLUGIN_UNIT} -o cat").count("Started ") == 1


def reset_leaves_nothing_hidden(node):
    node.run("nodeagent reset --keep-driver")

    assert node.out("ls /run/systemd/system/*/*withheld* /run/nodeagent-* /run/nodeagent/hidden*") == ""


@pytest.mark.long
def test_the_slices_of_the_other_gpus_are_served(boot):
    node = boot(NC_A100, baked=True, azure=False)
    node.start({"mig": {"profile": "MIG3g"}})

    a_node_that_boots_with_a_lost_gpu_slices_and_serves_the_rest(node)
    an_xid_takes_every_slice_of_its_gpu(node)
    a_gpu_that_is_unfit_at_boot_is_never_offered(node)
    reset_leaves_nothing_hidden(node)
