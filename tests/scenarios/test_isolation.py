"""A pod gets the GPUs that it asked for, and no others."""

import json
import os
import re

import pytest

from tests.scenarios.operator import CDI, DRA, ENVVAR, NC_H100, PLUGIN_UNIT

CONFIG = "/etc/containerd/config.toml"
PLUGIN_SPEC = "/var/run/cdi/k8s.device-plugin.nvidia.com-gpu.json"
BOTH = ["/dev/nvidia0", "/dev/nvidia1"]
# Other scenarios take each road on containerd 2 with the stand-ins.
CONTAINERDS = [1, 2] if os.environ.get("NODEAGENT_LAB_REAL_PROGRAMS") else [1]


def exposure(node):
    """What `status` and `doctor` say of it. They must agree."""
    told = [each["message"] for each in node.doctor()["findings"] if each["name"] == "gpus-exposed"]
    assert [f"E94 {message}" for message in told] == node.status()["warnings"]
    return "".join(told)


def by_default_nothing_is_edited_and_the_variable_opens_nothing_until_envvar_is_chosen(node):
    before, pids = node.read(CONFIG), node.pids("containerd")

    node.start()

    assert (node.read(CONFIG), node.pids("containerd")) == (before, pids)
    assert (len(node.gpus_in_pod()), node.gpus_in_pod("greedy"), exposure(node)) == (1, [], "")

    assert node.start(ENVVAR)["state"] == "ready"
    assert (len(node.gpus_in_pod()), node.gpus_in_pod("greedy")) == (1, BOTH)
    assert "deviceListStrategy to cdi-cri" in exposure(node)

    node.hold()
    node.start(CDI)
    assert "default/long" in node.status()["warnings"][0]
    assert 'default_runtime_name = "nvidia"' in node.read(CONFIG)
    node.release()
    node.until_status(lambda status: status["state"] == "ready" and not status["warnings"])
    assert (len(node.gpus_in_pod()), node.gpus_in_pod("greedy"), exposure(node)) == (1, [], "")


def a_flag_of_the_sites_that_outranks_the_strategy_is_judged_by_the_real_grant(node):
    flags = "[Service]\nExecStart=\nExecStart=/usr/bin/nvidia-device-plugin --device-list-strategy=envvar\n"
    node.write(f"/etc/systemd/system/{PLUGIN_UNIT}.service.d/10-site.conf", flags)

    node.run(f"systemctl daemon-reload; systemctl restart --no-block {PLUGIN_UNIT}")

    error = node.becomes("failed")["error"]
    assert (error["code"], "by NVIDIA_VISIBLE_DEVICES" in error["message"]) == (94, True)


def somebody_elses_plugin_that_needs_nvidias_runtime_is_not_called_ready_without_it(node):
    # The agent's own plugin has left its CDI specification behind.
    node.start({"devicePlugin": {"enabled": False, "deviceListStrategy": "cdi-cri"}})
    node.until(f"! systemctl is-active {PLUGIN_UNIT}")
    node.run(f"test -s {PLUGIN_SPEC} && systemd-run /usr/bin/nvidia-device-plugin")

    assert "deviceListStrategy to envvar" in node.becomes("failed")["error"]["message"]

    node.start({"devicePlugin": {"enabled": False}}, "--wait=ready")
    assert len(node.gpus_in_pod()) == 1


@pytest.mark.long
def test_the_variable_gives_gpus_only_while_nvidias_runtime_is_the_default(boot):
    node = boot(NC_H100, baked=True)

    by_default_nothing_is_edited_and_the_variable_opens_nothing_until_envvar_is_chosen(node)
    a_flag_of_the_sites_that_outranks_the_strategy_is_judged_by_the_real_grant(node)
    somebody_elses_plugin_that_needs_nvidias_runtime_is_not_called_ready_without_it(node)


def a_pod_of_the_runtime_class_sees_every_gpu_and_others_still_see_none(node):
    node.start({"toolkit": {"runtimeClass": True}})
    runtime_class = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "nvidia"}
    node.run("kubectl apply -f -", input=json.dumps(runtime_class | {"metadata": {"name": "nvidia"}}))

    assert node.gpus_in_pod("greedy") == []

    node.run("sed -i '/hostNetwork/a\\  runtimeClassName: nvidia' /usr/share/lab/greedy.yaml")
    assert node.gpus_in_pod("greedy") == BOTH
    node.run("sed -i /runtimeClassName/d /usr/share/lab/greedy.yaml")


@pytest.mark.long
@pytest.mark.parametrize("containerd", CONTAINERDS)
def test_a_pod_gets_exactly_its_gpu_by_every_road(boot, containerd):
    """With NODEAGENT_LAB_REAL_PROGRAMS, this is the test of NVIDIA's own plugins, runtime and hook."""
    node = boot(NC_H100, baked=True, control_plane=True, containerd=containerd)
    mig = {"mig": {"profile": "MIG3g"}}

    a_pod_of_the_runtime_class_sees_every_gpu_and_others_still_see_none(node)
    for config, pod, slices, stolen in [
        ({}, "gpu", 0, []),
        (mig, "gpu", 1, []),
        (mig | ENVVAR, "gpu", 1, None),
        (ENVVAR, "gpu", 0, BOTH),
        (DRA, "claim", 0, []),
    ]:
        node.start(config)
        seen = node.pod(pod)

        assert node.step("canary")["state"] == "done", config
        assert (
            len(re.findall(r"^GPU [0-9]", seen, re.M))
            == len(re.findall(r"^/dev/nvidia[0-9]", seen, re.M))
            == 1
        )
        assert seen.count("MIG 3g") == slices, config
        assert stolen is None or node.gpus_in_pod("greedy") == stolen, config
