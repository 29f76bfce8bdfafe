"""Input that once gave a traceback, or took quadratic time."""

import json
import time

import pytest

from nodeagent import paths
from nodeagent.config import layers
from nodeagent.config.schema import Mig, MigRule
from nodeagent.errors import Cause, Failure
from nodeagent.host import containerd, grpc, kubelet, state, statusfile
from nodeagent.host.containerd_config import Configuration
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
def test_a_cri_status_of_another_shape_counts_as_no_answer(monkeypatch, config):
    monkeypatch.setattr(grpc, "call", lambda *_: field(2, field(1, b"config"), field(2, config.encode())))

    assert containerd.live("") is None


@pytest.mark.parametrize("question", [kubelet.Kubelet.allocatable, kubelet.Kubelet.pods_with_gpus])
def test_a_damaged_answer_from_kubelet_is_a_numbered_error(monkeypatch, question):
    monkeypatch.setattr(grpc, "call", lambda *_: field(1, b"\x80"))

    with pytest.raises(Failure, match="not protobuf") as raised:
        question(kubelet.Kubelet(0))

    assert raised.value.cause is Cause.KUBELET_DOWN


def test_a_record_that_is_nested_too_deeply_counts_as_empty(tmp_path):
    write_tree(tmp_path, {str(paths.STATE).lstrip("/"): f'{{"mig": true, "a": {DEEP}}}'})

    assert state.load(tmp_path) == state.State()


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
    ("target", "head", "piece", "times"),
    [
        ("driver-version", b"NVRM version: NVIDIA UNIX ", b"Kernel Module ", 10_000),
        ("history", b"Start-Date: a\nUpgrade: ", b"nvidia-a ", 7_000),
        ("openpgp", b"", b"-----BEGIN PGP PUBLIC KEY BLOCK-----", 4_000),
    ],
    ids=short,
)
def test_a_line_that_never_ends_is_read_quickly(tmp_path, target, head, piece, times):
    start = time.process_time()

    TARGETS[target].run(head + piece * times, tmp_path)

    assert time.process_time() - start < 0.5


def test_a_gpu_that_is_named_twice_is_found_quickly_in_a_long_list():
    mig = Mig(gpus=(MigRule(tuple(range(1000)) * 15, "MIG1g"),))
    start = time.process_time()

    assert layers._contradiction(mig) == "mig.gpus names GPU 0 twice"
    assert time.process_time() - start < 0.5
