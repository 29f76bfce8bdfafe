"""The numbers with which an immutable system fails to get its driver."""

import hashlib
import socket

import pytest

from nodeagent.config.schema import Registry
from nodeagent.model import paths
from nodeagent.model.errors import Failure
from nodeagent.model.facts import Driver
from nodeagent.nvidia.driver import preinstalled
from nodeagent.nvidia.driver.sysexts.sysext_images import Source
from nodeagent.nvidia.host import Host
from nodeagent.system import identity
from nodeagent.system.web import oci
from tests.machines import T4, machine, planned

VERSION = "3.0.20260809"
LAYER = {
    "digest": f"sha256:{hashlib.sha256(b'image').hexdigest()}",
    "size": len(b"image"),
    "annotations": {"org.opencontainers.image.title": "gpu.raw"},
}
CORRUPT = [(200, {"tags": [VERSION]}), (200, {"layers": [LAYER]}), (200, b"other")]


@pytest.fixture
def error_of_pull(monkeypatch, tmp_path):
    """The number with which a pull from that port fails. It must leave no image."""
    monkeypatch.setattr(paths, "SYSEXTS", tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def error_of_pull(port):
        host = f"127.0.0.1:{port}"
        access = oci.Access((Registry(host, plain_http=True),), identity=None)
        source = Source(repository=f"{host}/r", version=VERSION, arch="x86_64", access=access)
        with pytest.raises(Failure) as failure:
            source.fetch("gpu")
        assert not list(tmp_path.rglob("*.raw"))
        return failure.value.cause.code

    return error_of_pull


@pytest.mark.parametrize(
    ("answers", "code"),
    [([(401, b"")] * 4, 212), ([(404, b"")] * 4, 231), ([(429, b"")] * 4, 211), (CORRUPT, 231)],
    ids=["401", "404", "429", "corrupt"],
)
def test_each_fault_of_the_registry_has_its_number(web, error_of_pull, answers, code):
    web.answers = list(answers)

    assert error_of_pull(web.server_port) == code


def test_a_registry_that_is_down_is_unreachable(error_of_pull):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))

        assert error_of_pull(deaf.getsockname()[1]) == 211


def t4_with(os_release):
    return machine(T4, system=identity.parse_os_release(os_release))


def test_a_system_with_no_version_id_has_no_sysexts():
    with pytest.raises(Failure, match="VERSION_ID") as refusal:
        planned(t4_with("ID=azurelinux\nVARIANT_ID=azurecontainerlinux"))

    assert refusal.value.cause.code == 232


def test_os_guard_is_refused_unless_it_has_a_driver(monkeypatch):
    monkeypatch.setattr(preinstalled, "find_driver", Driver)
    steps = planned(t4_with("ID=azurelinux\nVARIANT_ID=osguard")).steps
    [step] = [step for step in steps if step.id == "driver-packages"]

    with pytest.raises(Failure, match="is not installed") as refusal:
        step.check(Host())

    assert refusal.value.cause.code == 224
