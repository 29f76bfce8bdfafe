"""A node that the released package set up takes today's package while it serves."""

import pytest

from tests.lab import branch_coverage, image
from tests.scenarios.operator import CDI, DRA, DRA_UNIT, H100, NC_H100, PLUGIN_UNIT

CONFIG = "/etc/containerd/config.toml"


@pytest.fixture(scope="module")
def released():
    if branch_coverage.wanted():
        pytest.skip("the lines of the released package would be counted as today's")
    if not (deb := image.released()):
        pytest.skip(f"this checkout's history lacks the released commit, {image.RELEASED}")
    return deb


def install(node, deb):
    node.run(f"apt-get install --yes --reinstall {node.put(deb)}")


def long_pod(node):
    """The process of the pod that `hold` started, which must still reach its GPU."""
    pid = node.out("pgrep -xf 'sleep 600'")
    assert "GPU 0" in node.run(f"chroot /proc/{pid}/root nvidia-smi -L").stdout
    return pid


def old_agent_still_reaches_the_gpus(node):
    """It writes the CDI spec only after its probes of NVML have passed."""
    node.run("systemctl kill --kill-whom=main --signal HUP nodeagent")
    node.run("rm /var/run/cdi/nvidia.yaml")
    node.until("test -s /var/run/cdi/nvidia.yaml", timeout=30)


def takes_the_new_package(node, *units):
    """Returns the status that the new agent reaches."""
    pids, pod, agent = node.pids("containerd", "kubelet", *units), long_pod(node), node.pids("nodeagent")

    node.run(f"dpkg --unpack {node.put(image.built('deb'))}")
    old_agent_still_reaches_the_gpus(node)
    node.run("dpkg --configure nodeagent")

    status = node.until_status(lambda now: now["state"] == "ready" and now["steps"] and "canary" in str(now))
    assert node.pids("nodeagent") != agent
    assert node.step("canary")["state"] == "done"
    node.start()
    assert (node.pids(*pids), long_pod(node)) == (pids, pod)
    assert node.journal("-u nodeagent -p err") == ""
    return status


def test_a_node_on_envvar_keeps_it_with_a_warning_until_the_key_is_set(boot, released):
    node = boot(H100, agent="none", containerd=1)
    install(node, released)
    node.start()
    node.hold()
    before = node.read(CONFIG)

    status = takes_the_new_package(node, PLUGIN_UNIT, "nvidia-persistenced", "nvidia-fabricmanager")

    [warning] = status["warnings"]
    assert "this node was set up with it" in warning
    assert (node.read(CONFIG), len(node.gpus_in_pod())) == (before, 1)
    node.release()
    assert node.start(CDI)["warnings"] == []
    assert (len(node.gpus_in_pod()), node.gpus_in_pod("greedy")) == (1, [])


def test_a_default_that_the_release_left_behind_goes_at_containerds_next_restart(boot, released):
    node = boot(NC_H100, agent="none", control_plane=True)
    install(node, released)
    node.start()
    node.start(DRA)
    node.hold("claim")

    status = takes_the_new_package(node, DRA_UNIT)

    assert "systemctl restart containerd" in status["warnings"][0]
    node.run("systemctl restart containerd")
    node.until_status(lambda now: now["state"] == "ready" and not now["warnings"])
    assert node.gpus_in_pod("greedy") == []
