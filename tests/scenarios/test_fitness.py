"""The passive checks, from the stand-in hardware to the Node."""

import json
import time

import pytest

from tests.scenarios.operator import PLUGIN_UNIT

GPU = "0001:00:00.0"
TOGETHER = {
    "nvlink-down": f"{GPU}: nvlink: only 17 of 18 NVLinks are up (down: link 3)",
    "pcie-narrow": f"{GPU}: pcie: the PCIe link is x8, and should be x16",
    "power-brake": f"{GPU}: throttle: a power brake holds its clocks down",
}
PORT = "infiniband: only 7 of 8 InfiniBand ports are active (mlx5_ib0 port 1 is down)"


def fit_condition(node, truth, *words):
    """Waits for GPUFit. The label follows it, but stays true while the agent is away from a fit node."""

    def condition(found):
        return next((each for each in found["status"]["conditions"] if each["type"] == "GPUFit"), {})

    def holds(found):
        is_labelled = found["metadata"]["labels"].get("nodeagent/fit") == str(truth != "False").lower()
        told = condition(found)
        return is_labelled and told.get("status") == truth and all(each in told["message"] for each in words)

    began = time.monotonic()
    told = condition(node.until_node(holds))
    print(f"GPUFit was {truth} after {time.monotonic() - began:.0f} s: {told['message']}")
    return told


def metrics(node):
    return node.read("/run/nodeagent/nodeagent.prom")


def a_healthy_node_is_fit_though_its_fabric_trains_slowly_and_a_link_saves_power(node):
    node.delay("fabric", 22)
    node.fault("pcie-idle")

    status = node.start(None, "--wait=fit")

    assert (status["fit"], status["warnings"]) == (True, [])
    assert [each["state"] for each in status["devices"]] == ["serving"] * 8
    assert status["devices"][0]["pci"] == GPU
    assert fit_condition(node, "True")["reason"] == "ChecksPassed"
    assert "NVLinks" not in node.journal()
    node.lift("pcie-idle")


def a_port_that_goes_down_makes_it_unfit_and_leaves_it_ready(node):
    node.fault("ib-down")

    assert fit_condition(node, "False", PORT)["reason"] == "Unfit"

    status = node.start()
    assert (status["state"], status["fit"], status["warnings"]) == ("ready", False, [f"E254 {PORT}"])
    assert node.run("nodeagent wait --for fit", check=False).returncode == 254
    assert 'nodeagent_infiniband_active{adapter="mlx5_ib0",port="1"} 0' in metrics(node)
    assert PORT in node.out("kubectl get events --field-selector reason=Unfit")
    assert node.start({"fitness": {"checks": {"infiniband": "off"}}}, "--wait=fit")["fit"]
    node.lift("ib-down")
    node.start({})


def lasting_faults_name_their_gpu_everywhere(node):
    plugin = node.pids(PLUGIN_UNIT)
    for fault in TOGETHER:
        node.fault(fault)

    fit_condition(node, "False", *TOGETHER.values())

    status = node.until_status(lambda status: len(status["devices"][0]["findings"]) == 3)
    assert [each["message"] for each in status["devices"][0]["findings"]] == list(TOGETHER.values())
    assert (status["state"], node.pids(PLUGIN_UNIT)) == ("ready", plugin)
    assert [each["message"] for each in node.doctor()["findings"]] == list(TOGETHER.values())
    assert f'nodeagent_fitness_check_failed{{check="pcie",pci="{GPU}"}} 1' in metrics(node)
    assert "not fit" in node.out("nodeagent doctor").splitlines()[0]
    node.until("kubectl get events --field-selector reason=Unfit | grep 'power brake'")
    node.run("nodeagent bundle --file /root/b.tgz && mkdir /root/b && tar -C /root/b -xf /root/b.tgz")
    from_bundle = json.loads(node.out("nodeagent doctor --root /root/b -o json"))
    assert [each["message"] for each in from_bundle["findings"]] == list(TOGETHER.values())


def a_restarted_agent_knows_them_at_once_and_they_end_with_their_cause(node):
    node.run("systemctl restart nodeagent")
    assert node.until_status(lambda status: status["fit"] is not None)["fit"] is False
    assert "second look" not in node.journal().rpartition("is starting")[2]

    for fault in TOGETHER:
        node.lift(fault)
    fit_condition(node, "True")


def mig_turns_nvlink_off_and_is_fit(node):
    node.start({"mig": {"gpus": [{"indices": [0], "profile": "7g.80gb"}]}}, "--wait=fit")

    assert node.is_fit()
    assert f'nodeagent_gpu_nvlinks_up{{pci="{GPU}"}}' not in metrics(node)


def a_pod_that_selects_fit_nodes_outlasts_a_slow_restart_of_the_agent_and_kubelet(node):
    node.hold(selector={"nodeagent/fit": "true"})

    node.run("systemctl stop nodeagent kubelet; systemctl start nodeagent; sleep 7; systemctl start kubelet")

    node.run("nodeagent wait --for fit --timeout 60")
    fit_condition(node, "True")
    node.run_gpu_pod()  # kubelet has admitted the old pod again by now.
    assert node.out("kubectl get pod long -o jsonpath={.status.phase}") == "Running"
    node.release()


def an_agent_that_is_killed_vouches_for_nothing(node):
    node.write("/run/systemd/system/nodeagent.service.d/x.conf", "[Service]\nRestart=no\n")
    node.run("systemctl daemon-reload; systemctl kill -s KILL --kill-whom=main nodeagent")

    assert fit_condition(node, "Unknown")["reason"] == "AgentStopped"
    assert node.status()["fit"] is None


@pytest.mark.long
def test_faults_of_links_and_clocks_show_on_the_node_and_end_with_their_cause(boot):
    node = boot(control_plane=True, baked=True)

    a_healthy_node_is_fit_though_its_fabric_trains_slowly_and_a_link_saves_power(node)
    a_port_that_goes_down_makes_it_unfit_and_leaves_it_ready(node)
    lasting_faults_name_their_gpu_everywhere(node)
    a_restarted_agent_knows_them_at_once_and_they_end_with_their_cause(node)
    a_pod_that_selects_fit_nodes_outlasts_a_slow_restart_of_the_agent_and_kubelet(node)
    mig_turns_nvlink_off_and_is_fit(node)
    an_agent_that_is_killed_vouches_for_nothing(node)


def test_on_bare_metal_a_reboot_hides_neither_a_dead_port_nor_what_the_full_test_found(boot):
    node = boot(azure=False, baked=True)
    node.start(
        {"fitness": {"expect": {"hostCopyGigabytes": 48}, "thresholds": {"lastingSeconds": 1}}}, "--wait=fit"
    )
    node.fault("slow-copy")
    assert node.run("nodeagent validate --level full", check=False).returncode == 254
    node.fault("ib-down")

    node.reboot()

    waited = node.run("nodeagent wait --for fit --timeout 90", check=False)
    assert waited.returncode == 254
    [warning] = node.until_status(lambda status: PORT in str(status["warnings"]))["warnings"]
    assert "GB/s from the host (expected 48)" in warning
    node.lift("ib-down")
    node.lift("slow-copy")
    node.run("nodeagent validate --level full")
    node.until_status(lambda status: status["fit"])
    assert "GPU-" not in node.read("/var/lib/nodeagent/self-test-failures.json")


def test_at_boot_nothing_is_fit_without_its_size_and_nothing_is_offered_before_a_check_that_withholds(boot):
    node = boot(baked=True)
    node.fault("imds", "down")
    node.fault("ib-down")
    assert node.start()["fit"] is None
    assert node.run("nodeagent validate", check=False).returncode == 234
    node.lift("imds")
    fitness = {"checks": {"infiniband": "withhold"}, "thresholds": {"lastingSeconds": 10}}
    node.start({"fitness": fitness}, "--wait=none")
    node.until_status(lambda status: PORT in str(status["error"]))

    node.reboot()

    node.until_status(lambda status: PORT in str(status["error"]))
    assert node.journal(f"-b -u {PLUGIN_UNIT} -g Started") == ""
