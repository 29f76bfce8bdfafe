"""Which runtime, kubeconfig and name kubelet has, from the ways in which people start it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodeagent.kube.distributions import standard
from nodeagent.kube.distributions.standard import K3S, MICROK8S, RKE2, STANDARD
from nodeagent.kube.kubelet_startup import Startup
from nodeagent.system.units import unit_commands
from nodeagent.system.units.unit_commands import Command
from tests.machines import write_tree

K3S_SOCKET, CRIO = "/run/k3s/containerd/containerd.sock", "/var/run/crio/crio.sock"


def started(distribution, *words, program=None, **variables):
    flags = distribution.kubelet_flags(Command(["program", *words], variables))
    return Startup(distribution, distribution.units[0], flags, program)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ('A="--x=1 --y=2"\n', "--x=1 --y=2"),
        ("A=--x=1 --y=2  \r\n", "--x=1 --y=2"),
        ("# A=no\n A = 'say \"$it\"'\n", 'say "$it"'),
        ("A=--x=1 \\\n--y=2\n", "--x=1 --y=2"),
        ('A="one\nB=two"\n', "one\nB=two"),
        ("A=first\nA=\n", ""),
    ],
)
def test_an_environment_file_reads_as_systemd_reads_it(text, value):
    assert unit_commands.parse_environment_file(text) == {"A": value}


@given(st.text(), st.text())
def test_any_value_stays_one_word_in_braces(value, file):
    variables = unit_commands.parse_environment_file(file) | {"A": value}

    assert unit_commands.expand(["--config", "${A}", "$${A}"], variables) == ["--config", value, "${A}"]


def test_kubeadms_variables_are_split_into_flags():
    startup = started(STANDARD, "$UNSET", "$ARGS", ARGS=f'--v=2 --container-runtime-endpoint="unix://{CRIO}"')

    assert startup.socket == CRIO


@pytest.mark.parametrize(
    ("files", "flags", "socket"),
    [
        ({}, [], None),
        ({"config": f"containerRuntimeEndpoint: unix://{CRIO}\n"}, [], CRIO),
        ({"config": f'{{"containerRuntimeEndpoint": "{CRIO}"}}'}, [], CRIO),
        (
            {"config": "containerRuntimeEndpoint: /a\n", "d/9.conf": "containerRuntimeEndpoint: /b\n"},
            [],
            "/b",
        ),
        ({"config": "containerRuntimeEndpoint: /a\n"}, ["--container-runtime-endpoint", "unix:///c"], "/c"),
        ({"config": "[unclosed"}, [], None),
    ],
)
def test_a_flag_outranks_a_drop_in_which_outranks_the_file(tmp_path, files, flags, socket):
    write_tree(tmp_path, files)

    startup = started(STANDARD, f"--config={tmp_path}/config", f"--config-dir={tmp_path}/d", *flags)

    assert startup.named_socket == socket


@pytest.mark.parametrize(
    ("version", "flags", "why"),
    [
        ("1.28.9", [], "kubelet 1.28"),
        ("1.28.9", ["--feature-gates=A=false,DevicePluginCDIDevices=true"], None),
        ("1.30.1", ["--feature-gates", "DevicePluginCDIDevices=false"], "is off"),
        ("1.29.0", [], None),
    ],
)
def test_a_kubelet_that_would_drop_cdi_devices_is_known(tmp_path, version, flags, why):
    (program := tmp_path / "kubelet").write_text(f"#!/bin/sh\necho Kubernetes v{version}\n")
    program.chmod(0o755)

    found = started(STANDARD, *flags, program=str(program)).why_no_cdi()

    assert why in found if why else found is None


@pytest.mark.parametrize(
    ("files", "words", "socket", "data", "name"),
    [
        ({}, [], K3S_SOCKET, "/var/lib/rancher/k3s", None),
        ({"c.yaml": "node-name: a\ndata-dir: /d\n"}, [], K3S_SOCKET, "/d", "a"),
        (
            {"c.yaml": "node-name: a\n", "c.yaml.d/1.yaml": "node-name: b\n"},
            ["-d", "/d"],
            K3S_SOCKET,
            "/d",
            "b",
        ),
        ({"c.yaml": "kubelet-arg: [hostname-override=c]\n"}, ["--data-dir=/d"], K3S_SOCKET, "/d", "c"),
        ({"c.yaml": f"container-runtime-endpoint: unix://{CRIO}\ndata-dir: /d\n"}, [], CRIO, "/d", None),
        ({"c.yaml": "docker: true\ndata-dir: /d\n"}, [], "/run/k3s/cri-dockerd/cri-dockerd.sock", "/d", None),
    ],
)
def test_k3s_tells_by_its_own_options(tmp_path, files, words, socket, data, name):
    write_tree(tmp_path, files)

    startup = started(K3S, "agent", *words, K3S_CONFIG_FILE=f"{tmp_path}/c.yaml")

    assert (startup.socket, startup.flag("--hostname-override")) == (socket, name)
    assert startup.flag("--kubeconfig") == f"{data}/agent/kubelet.kubeconfig"


def test_rke2_and_microk8s_have_places_of_their_own():
    assert started(RKE2).flag("--kubeconfig") == "/var/lib/rancher/rke2/agent/kubelet.kubeconfig"
    assert started(MICROK8S).socket == "/var/snap/microk8s/common/run/containerd.sock"


@pytest.mark.parametrize("key", ["Before", "WantedBy"])
def test_the_gate_names_the_unit_of_every_distribution(request, key):
    lines = (request.config.rootpath / "units/nodeagent-gate.service").read_text().splitlines()

    named = {unit for line in lines if line.startswith(f"{key}=") for unit in line.partition("=")[2].split()}

    assert named >= set(standard.UNITS)
