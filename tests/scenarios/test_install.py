"""Each way of installing the agent, and upgrading and removing it."""

import shutil
import subprocess

import pytest

from tests.lab import image
from tests.lab.layers import CHECKOUT
from tests.scenarios.operator import PLUGIN_UNIT, T4

OTHERS = ("kubelet", "containerd", PLUGIN_UNIT, "nvidia-fabricmanager", "nvidia-persistenced")
PIP = "python3 -m venv /root/env && /root/env/bin/pip install -q --no-index --find-links /srv/wheels"
# Debian's rpm has an empty database, so it is told what a RHEL host would have.
RPM_HOST = """Name: host
Version: 1
Release: 1
Summary: host
License: none
Provides: /bin/sh, kmod, systemd = 252, libsystemd.so.0()(64bit), libc.so.6(GLIBC_2.34)(64bit)
%description
%files
"""
INSTALL = {"deb": "apt-get install -y", "rpm": "rpm -U"}
REMOVE = {"deb": "apt-get remove -y nodeagent", "rpm": "rpm -e nodeagent"}


def install(node, kind):
    if kind == "rpm":
        node.write("/root/host.spec", RPM_HOST)
        node.run("cd /root; rpmbuild -bb host.spec && rpm -i rpmbuild/RPMS/*/host-*.rpm")
    node.run(f"{INSTALL[kind]} {node.put(image.built(kind))}")


def assert_boots_cleanly(node):
    node.run("systemctl is-system-running --wait", check=False)
    # A unit that keeps restarting is not failed yet.
    node.until("! systemctl list-units --no-legend --state=activating | grep .")
    assert node.out("systemctl --failed --no-legend") == ""


def assert_comes_up_and_comes_back(node):
    assert node.start()["gpus"]["advertised"] == 8
    node.reboot()
    node.until("nodeagent wait --for ready --timeout 90", 90)
    assert "H100" in node.run_gpu_pod()
    assert node.journal("-u nodeagent -p err") == ""
    node.fault("nvml-error", 14)
    node.run("sleep 0.5")
    node.refused(code=87)
    assert "Replace the node." in node.journal("-xu nodeagent")


def a_package_does_nothing_until_start_and_then_brings_a_node_with_no_python_up(node, kind):
    assert node.out("ls -d /usr/bin/python* /usr/lib/python*; command -v gcc gpg") == ""

    install(node, kind)
    node.reboot()

    node.await_cluster(registered=True)
    assert node.out("systemctl is-enabled nodeagent nodeagent-gate").split() == ["disabled"] * 2
    assert node.out("ls -d /run/nodeagent /sys/module/nvidia") == ""
    verify = node.run("systemd-analyze verify --man=no nodeagent.service nodeagent-gate.service")
    assert verify.stdout + verify.stderr == ""
    assert_comes_up_and_comes_back(node)
    assert node.out("ls /etc/systemd/system/nodeagent*") == ""


def an_upgrade_restarts_only_the_agent_and_a_removal_leaves_a_node_that_boots_cleanly(node, kind):
    node.start({"expectedGpus": 8})
    kept = "cat /etc/nodeagent/config.json /var/lib/nodeagent/state.json"
    pids, agent, files = node.pids(*OTHERS), node.pids("nodeagent"), node.out(kept)

    node.run(f"{INSTALL[kind]} {node.put(image.next_release(kind))}")

    node.run("nodeagent wait --for ready --timeout 60")
    assert node.pids("nodeagent") != agent
    assert (node.pids(*OTHERS), node.out(kept)) == (pids, files)

    node.run(REMOVE[kind])

    assert (node.pids(*OTHERS), node.out(kept)) == (pids, files)
    assert "H100" in node.run_gpu_pod()
    assert (
        node.out("ls -d /usr/lib/nodeagent; find /etc/systemd -name 'nodeagent*'; pgrep -x nodeagent") == ""
    )
    node.reboot()
    assert_boots_cleanly(node)
    assert node.pids("kubelet", "nvidia-fabricmanager")


@pytest.mark.parametrize("kind", ["deb", "rpm"])
def test_a_package_is_installed_upgraded_and_removed(boot, kind):
    node = boot(agent="none")

    a_package_does_nothing_until_start_and_then_brings_a_node_with_no_python_up(node, kind)
    node.lift("nvml-error")
    node.run("nodeagent resume --clear-faults")
    node.becomes("ready")
    an_upgrade_restarts_only_the_agent_and_a_removal_leaves_a_node_that_boots_cleanly(node, kind)


def test_the_sysext_brings_up_a_node_whose_usr_is_read_only(boot, tmp_path):
    node = boot(agent="none", preinstalled="open")
    packages = (
        "nvidia/ubuntu/x86_64/*container*.deb $(find microsoft -name 'nvidia-device-plugin*24.04*.deb')"
    )
    node.run(f"cd /srv/archive && SYSTEMD_OFFLINE=1 dpkg -i {packages}")
    # A guest has no loop devices, so the image is unpacked.
    subprocess.run(
        ["unsquashfs", "-q", "-n", "-d", tmp_path / "nodeagent", image.built("sysext")], check=True
    )
    archive = shutil.make_archive(tmp_path / "image", "tar", tmp_path, "nodeagent")

    node.run(f"mkdir -p /var/lib/extensions && tar -xf {node.put(tmp_path / archive)} -C /var/lib/extensions")
    node.run("systemd-sysext refresh")

    assert node.run("touch /usr/x", check=False).returncode
    assert_comes_up_and_comes_back(node)
    assert node.out("systemctl is-enabled systemd-sysext") == "enabled"
    assert node.show("nodeagent", "FragmentPath") == "/etc/systemd/system/nodeagent.service"

    node.lift("nvml-error")
    node.run("systemctl stop nodeagent; systemd-sysext unmerge; rm -r /var/lib/extensions/nodeagent")
    node.reboot()
    assert_boots_cleanly(node)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_pip_gives_a_full_product_whose_units_point_at_its_environment(boot, source, tmp_path):
    node = boot(agent="none", python=True)
    if source == "wheel":
        target = node.put(image.built("wheel"))
    else:
        files = ["pyproject.toml", "README.md", "LICENSE", ".gitignore", "nodeagent", "units"]
        subprocess.run(["tar", "-cf", tmp_path / "source.tar", "-C", CHECKOUT, *files], check=True)
        commit = (
            "git init -q && git add -A && git -c user.name=lab -c user.email=lab@localhost commit -qm lab"
        )
        archive = node.put(tmp_path / "source.tar")
        node.run(f"mkdir /root/src; cd /root/src; tar --no-same-owner -xf {archive}; {commit}")
        target = "git+file:///root/src"

    node.run(f"{PIP} {target} && rm -rf /root/src && ln -s /root/env/bin/nodeagent /usr/local/bin")

    assert_comes_up_and_comes_back(node)
    assert "/root/env/bin/python" in node.show("nodeagent", "ExecStart")


def test_a_package_takes_over_from_an_earlier_installation(boot):
    node = boot(T4, agent="checkout", kubernetes=False)
    node.start()
    node.run("rm /usr/bin/nodeagent")
    install(node, "deb")

    node.start()

    assert (
        node.out(f"readlink /proc/{node.show('nodeagent', 'MainPID')}/exe")
        == "/usr/lib/nodeagent/bin/python3"
    )
    node.reboot()
    node.run("nodeagent wait --for driver --timeout 60")


def test_a_reinstall_restores_what_was_enabled_and_an_upgrade_spares_an_agent_with_a_bad_file(boot):
    node = boot(T4, kubernetes=False)
    node.start()
    assert node.out(f"systemctl is-enabled {PLUGIN_UNIT}") == "disabled"
    node.run(REMOVE["deb"])
    install(node, "deb")
    assert node.out("systemctl is-enabled nodeagent nodeagent-gate").split() == ["enabled"] * 2
    node.run("systemctl mask nodeagent-gate")
    node.start()
    agent = node.pids("nodeagent")
    node.write("/etc/nodeagent/config.json", "{oops")

    node.run(f"dpkg -i {node.put(image.built('deb'))}")

    assert node.pids("nodeagent") == agent


def test_a_purge_removes_state_and_configuration_and_leaves_the_driver(boot):
    node = boot(T4, kubernetes=False, baked=True)
    node.start({})

    node.run("apt-get purge -y nodeagent")

    assert node.out("ls -d /etc/nodeagent /var/lib/nodeagent /run/nodeagent") == ""
    assert "T4" in node.out("nvidia-smi -L")


def test_the_bundled_python_trusts_the_hosts_own_authority(boot):
    node = boot(T4, kubernetes=False)
    subject = "-subj /CN=site -addext subjectAltName=IP:127.0.0.1"
    node.run(f"cd /root; openssl req -x509 -newkey rsa:2048 -noenc -keyout key -out site.crt {subject}")
    node.run("cd /root; systemd-run -qd openssl s_server -accept 127.0.0.1:8443 -key key -cert site.crt -www")
    node.until("ss -ltn | grep :8443")
    node.write("/root/c.json", '{"sources": {"apt": {"nvidia": {"keyUrl": "https://127.0.0.1:8443/"}}}}')
    assert "certificate verify failed" in node.out("nodeagent preflight --config /root/c.json")

    node.run("cp /root/site.crt /usr/local/share/ca-certificates && update-ca-certificates")

    assert "is no use as a key" in node.out("nodeagent preflight --config /root/c.json")
