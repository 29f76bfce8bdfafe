"""The self-test and `validate` on real parts. What its answers mean is in tests/features/."""

import json
import re

import pytest

from tests.scenarios.operator import DRA, H100, NC_H100, PLUGIN_UNIT

BAD = "0001:00:00.0"
BAD_UUID = "GPU-1ab00000-0000-4000-8000-000000000000"
WORKERS = "pgrep -f 'nodeagent.health.selftest.chil[d]'"


def validate(node, level="quick", code=0):
    result = node.run(f"nodeagent validate --level {level} -o json", check=False)
    assert result.returncode == code, result.stdout + result.stderr
    document = json.loads(result.stdout)
    assert document["fit"] == (code == 0)
    return document["checks"]


def with_status(checks, status, name=None):
    """The names and GPUs of the checks that have this status."""
    found = [each for each in checks if each["status"] == status and name in (None, each["name"])]
    return sorted({(each["name"], each["pci"]) for each in found})


def begin_slow_validate(node):
    """Returns once it has a context on a GPU."""
    node.delay("kernel", 60)
    node.run(": > /var/log/lab/calls; rm -f /root/code")
    node.run("systemd-run --quiet sh -c 'nodeagent validate -o json > /root/validated; echo $? > /root/code'")
    node.until("grep -q ^cuCtxCreate /var/log/lab/calls")


def end_of_slow_validate(node):
    code = int(node.until("grep . /root/code", timeout=30).stdout)
    assert node.out(WORKERS) == ""
    return code, json.loads(node.read("/root/validated"))


def contexts(node):
    """The minors of the GPUs on which a context was made."""
    return sorted(int(line.split()[1]) for line in node.calls("cuCtxCreate"))


def minor_of_long_pod(node):
    nodes = node.out("ls /proc/$(pgrep -xf 'sleep 600')/root/dev")
    [minor] = re.findall(r"^nvidia([0-9]+)$", nodes, re.M)
    return int(minor)


def was_never_offered(node):
    return BAD_UUID not in node.out("cat /var/lib/kubelet/device-plugins/kubelet_internal_checkpoint")


def a_gpu_that_miscomputes_is_never_offered(node):
    node.fault("miscompute")

    assert BAD in node.refused(code=254)

    assert contexts(node) == list(range(8))
    assert node.step("self-test")["message"].endswith("7 passed, 1 failed")
    node.until_status(lambda status: not status["applying"] and node.step("kubelet")["state"] == "done")
    assert was_never_offered(node)
    node.until_status(lambda status: status["gpus"]["advertised"] == 7)
    assert node.doctor()["findings"][0]["consequences"] == ["this GPU is withheld from new pods"]


def the_verdict_outlasts_the_agent_and_its_cause(node):
    node.lift("miscompute")

    node.run("systemctl restart nodeagent")

    assert BAD in node.refused(code=254)
    assert len(contexts(node)) == 8
    assert was_never_offered(node)


def it_outlasts_a_lost_record_while_a_job_keeps_the_gpu_from_a_new_test(node):
    node.fault("gpu-process")

    node.run("truncate -s 100 /run/nodeagent/self-test.json")

    node.until("test $(wc -c < /run/nodeagent/self-test.json) -gt 100")
    assert BAD in node.refused(code=254)
    assert was_never_offered(node)
    node.lift("gpu-process")


def a_test_that_crashes_does_not_end_it(node):
    node.fault("cuda-error", "crash")

    checks = validate(node, code=254)

    assert with_status(checks, "WARNING") == with_status(checks, "ERROR") == [("compute", BAD)]
    assert len(with_status(checks, "OK", "compute")) == 7
    node.lift("cuda-error")


def a_pass_ends_it(node):
    assert len(with_status(validate(node), "OK", "compute")) == 8

    node.until_status(lambda status: status["state"] == "ready" and status["gpus"]["advertised"] == 8)
    assert not was_never_offered(node)


def the_same_failure_everywhere_only_warns(node):
    node.fault("miscompute", "all")

    assert len(with_status(validate(node), "WARNING", "compute")) == 8

    status = node.until_status(lambda status: "the test itself is in doubt" in str(status["warnings"]))
    assert (status["state"], status["gpus"]["advertised"]) == ("ready", 8)
    node.lift("miscompute")


def the_full_level_finds_the_one_slow_gpu(node):
    node.fault("slow-copy")

    checks = validate(node, "full", code=254)

    assert with_status(checks, "ERROR") == [("nvlink", BAD), ("pcie", BAD)]
    assert "55.0 GB/s from the host, generation 5, 16 lanes" in str(checks)
    node.lift("slow-copy")
    assert with_status(validate(node, code=254), "ERROR") == [("nvlink", BAD), ("pcie", BAD)]
    assert node.status()["state"] == "ready"
    validate(node, "full")


def a_pod_that_is_admitted_ends_the_test_of_its_gpu(node):
    begin_slow_validate(node)
    assert "another self-test" in node.run("nodeagent validate", check=False).stderr
    node.lift("kernel")

    node.hold()

    code, document = end_of_slow_validate(node)
    held = f"{minor_of_long_pod(node) + 1:04x}:00:00.0"
    assert (code, with_status(document["checks"], "SKIPPED", "compute")) == (0, [("compute", held)])
    assert len(with_status(document["checks"], "OK", "compute")) == 7
    assert document["untested"] == [held]


def a_new_agent_with_no_record_leaves_the_pods_gpu_alone(node):
    plugin = node.pids(PLUGIN_UNIT)
    node.run("systemctl stop nodeagent; rm /run/nodeagent/self-test.json; : > /var/log/lab/calls")

    assert node.start()["warnings"] == []

    assert set(range(8)) - set(contexts(node)) == {minor_of_long_pod(node)}
    assert node.pids(PLUGIN_UNIT) == plugin


def so_does_validate_while_kubelet_is_down(node):
    node.run("systemctl stop kubelet; : > /var/log/lab/calls")

    node.run("nodeagent validate")

    assert set(range(8)) - set(contexts(node)) == {minor_of_long_pod(node)}


def a_lost_gpu_and_an_xid_are_named_by_their_address_even_with_no_daemon(node):
    node.run("systemctl stop nodeagent; lab xid 79 3; lab fault gpu-lost")

    checks = validate(node, code=93)

    assert with_status(checks, "ERROR") == [("health", BAD), ("health", "0004:00:00.0")]


@pytest.mark.long
def test_a_gpu_is_offered_only_after_a_right_result_and_is_never_tested_under_a_pod(boot):
    node = boot(H100, baked=True)

    a_gpu_that_miscomputes_is_never_offered(node)
    the_verdict_outlasts_the_agent_and_its_cause(node)
    it_outlasts_a_lost_record_while_a_job_keeps_the_gpu_from_a_new_test(node)
    a_test_that_crashes_does_not_end_it(node)
    a_pass_ends_it(node)
    the_same_failure_everywhere_only_warns(node)
    the_full_level_finds_the_one_slow_gpu(node)
    a_pod_that_is_admitted_ends_the_test_of_its_gpu(node)
    a_new_agent_with_no_record_leaves_the_pods_gpu_alone(node)
    so_does_validate_while_kubelet_is_down(node)
    a_lost_gpu_and_an_xid_are_named_by_their_address_even_with_no_daemon(node)


def a_test_that_hangs_only_warns(node):
    node.delay("kernel", 60)

    status = node.start(DRA | {"timeouts": {"nvmlSeconds": 5}})

    assert status["state"] == "ready"
    node.until_status(lambda status: "gave no answer in 9 s" in str(status["warnings"]))
    assert node.out(WORKERS) == ""
    node.lift("kernel")


def a_claimed_gpu_is_left_alone(node):
    node.hold("claim")
    node.run(": > /var/log/lab/calls")

    validate(node)

    assert contexts(node) == [1 - minor_of_long_pod(node)]
    node.release()


def a_gpu_with_a_process_or_in_exclusive_mode_is_left_alone(node):
    for fault in ("gpu-process", "exclusive-mode"):
        node.fault(fault)
        node.run(": > /var/log/lab/calls")

        assert with_status(validate(node), "SKIPPED", "compute") == [("compute", BAD)]

        assert contexts(node) == [1]
        node.lift(fault)


def the_test_gives_way_to_a_pause(node):
    begin_slow_validate(node)

    node.run("nodeagent pause")

    assert end_of_slow_validate(node)[0] == 250
    node.run("nodeagent resume")


def the_test_gives_way_to_a_mig_change_and_then_tries_each_slice(node):
    begin_slow_validate(node)
    node.lift("kernel")

    node.start(DRA | {"mig": {"profile": "MIG3g"}})

    assert end_of_slow_validate(node)[0] == 18
    node.run(": > /var/log/lab/calls")
    assert len(with_status(validate(node, "full"), "OK", "compute")) == 2
    assert contexts(node) == [0, 0, 1, 1]


def the_test_gives_way_to_a_reset(node):
    begin_slow_validate(node)

    node.run("nodeagent reset")

    assert end_of_slow_validate(node)[0] == 18
    node.run("test ! -e /sys/module/nvidia")


@pytest.mark.long
def test_the_self_test_never_stands_in_the_way(boot):
    node = boot(NC_H100, baked=True, control_plane=True)

    a_test_that_hangs_only_warns(node)
    a_claimed_gpu_is_left_alone(node)
    a_gpu_with_a_process_or_in_exclusive_mode_is_left_alone(node)
    the_test_gives_way_to_a_pause(node)
    the_test_gives_way_to_a_mig_change_and_then_tries_each_slice(node)
    the_test_gives_way_to_a_reset(node)
