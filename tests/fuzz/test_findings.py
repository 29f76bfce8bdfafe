"""Input that once gave a traceback."""

import json

import pytest

from nodeagent.kube import cri, grpc, kubelet
from nodeagent.kube.runtimes.containerd_config import Configuration
from nodeagent.model import paths
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.gpus import Survey
from nodeagent.nvidia.container.cdi import staleness
from nodeagent.system import device_nodes
from nodeagent.system.stored import state, statusfile
from tests.fuzz.targets import STATUS, TARGETS, field
from tests.machines import write_tree

DEEP = "[" * 1100 + "]" * 1100


def short(value):
    return str(value)[:40]


@pytest.mark.parametrize(
    ("text", "evidence"),
    [
        ('version = "2"', "version"),
        ("imports = 1", "imports"),
        ('imports = ["\\u0000/*"]', "imports"),
        ("disabled_plugins = true", "disabled_plugins"),
        ("grpc.address = 1", "grpc.address"),
        ("plugins.cri.containerd.default_runtime_name = true", "default_runtime_name"),
        ('plugins.cri.containerd.runtimes.runc = "a"', "runtimes"),
        ('plugins."io.containerd.cri.v1.runtime".containerd.runtimes.runc.options = 1', "options"),
        (f"a = {DEEP}", "recursion"),
        (f"[{'a.' * 600}a]", "recursion"),
    ],
    ids=short,
)
def test_a_value_of_the_wrong_type_in_containerds_file_is_named(tmp_path, text, evidence):
    main = write_tree(tmp_path, {"config.toml": text}) / "config.toml"

    with pytest.raises(Failure, match=f"config.toml: .*{evidence}") as raised:
        Configuration(main, (2, 2))

    assert raised.value.cause is Cause.CONTAINERD_FAILED


@pytest.mark.parametrize("config", ["[]", '{"containerd": {"runtimes": null}}', DEEP], ids=short)
def test_a_cri_status_of_another_shape_names_no_runtime(monkeypatch, config):
    monkeypatch.setattr(grpc, "call", lambda *_: field(2, field(1, b"config"), field(2, config.encode())))

    assert cri.ask("").handlers is None


@pytest.mark.parametrize("question", [kubelet.Kubelet.allocatable, kubelet.Kubelet.pods_with_gpus])
def test_a_damaged_answer_from_kubelet_is_a_numbered_error(monkeypatch, question):
    monkeypatch.setattr(grpc, "call", lambda *_: field(1, b"\x80"))

    with pytest.raises(Failure, match="not protobuf") as raised:
        question(kubelet.Kubelet(0))

    assert raised.value.cause is Cause.KUBELET_DOWN


def test_a_record_that_is_nested_too_deeply_keeps_the_fields_before_that(tmp_path):
    write_tree(tmp_path, {str(paths.STATE).lstrip("/"): f'{{"mig": true, "a": {DEEP}}}'})

    assert state.load(tmp_path) == state.State(mig=True)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (json.dumps(STATUS), STATUS),
        ('{"version": 1, "steps": [{}]}', None),
        ('{"version": 1, "error": 1}', None),
        (DEEP, None),
    ],
    ids=short,
)
def test_the_status_in_a_bundle_counts_only_if_it_is_whole(tmp_path, text, expected):
    assert statusfile.last(write_tree(tmp_path, {"status.json": text}) / "status.json") == expected


@pytest.mark.parametrize(
    ("target", "data"),
    [
        ("apt", b"nvidia-open | Packages\n"),
        ("dnf", b"Installing:\n replacing\n"),
        ("kmsg", b"4," + b"8" * 5000 + b",0,-;a\n"),
    ],
    ids=short,
)
def test_an_odd_line_does_not_stop_the_reading(tmp_path, target, data):
    assert TARGETS[target].run(data, tmp_path)


@pytest.mark.parametrize(
    "data",
    [
        b"a: 2025-13-01",
        b"{containerEdits: {mounts: [{hostPath: a.so.580.1}], deviceNodes: [{path: null}]}, devices: []}",
        b'{containerEdits: {mounts: [{hostPath: "\\0.so.580.1"}]}, devices: []}',
    ],
    ids=short,
)
def test_an_odd_cdi_specification_is_stale(data):
    assert staleness(data.decode(), Survey("580.1", ()), device_nodes.numbers)
