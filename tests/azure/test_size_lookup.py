"""The step that asks for the VM's size, against a server on the loopback."""

import socket
import time

import pytest

from nodeagent.azure import size_lookup
from nodeagent.engine.retry import retried
from nodeagent.engine.step import Fine
from nodeagent.model import paths
from nodeagent.model.errors import Failure
from nodeagent.nvidia.host import Host
from nodeagent.plan import inventory
from nodeagent.system import identity, pci_bus
from tests.hosts import add_card, make_host
from tests.machines import H100, configured, machine, planned, write_tree
from tests.web import endless

SIZE = "Standard_NC40ads_H100_v5"
ANSWER = (200, {"vmSize": SIZE})
AZURE = machine(H100, azure=True)


@pytest.fixture(autouse=True)
def records(tmp_path, monkeypatch):
    for name in ("STATE", "TAGS"):
        monkeypatch.setattr(paths, name, tmp_path / getattr(paths, name).name)


def lookup(endpoint, enabled=True):
    config = configured({"imds": {"enabled": enabled, "endpoint": endpoint}})
    [step] = size_lookup.size_steps(config, AZURE)
    return step


def failure_of(step):
    with pytest.raises(Failure) as caught:
        step.apply(Host())
    return caught.value


@pytest.mark.parametrize(("answer", "why"), [((500, b""), "HTTP 500"), ((200, b"<html>"), "not JSON")])
def test_a_bad_answer_is_error_234_says_why_and_is_tried_again(web, answer, why):
    web.answers = [answer]

    failure = failure_of(lookup(web.url))

    assert (failure.cause.code, failure.severity, failure.transient) == (234, "error", True)
    assert why in failure.message


def test_a_refused_connection_is_error_234_and_is_tried_again():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        failure = failure_of(lookup(f"http://127.0.0.1:{deaf.getsockname()[1]}"))

    assert (failure.cause.code, failure.transient) == (234, True)
    assert "Connection refused" in failure.message


def test_a_temporary_410_is_waited_out(web, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: None)
    web.answers = [(410, b"")] * 4 + [ANSWER]
    step = lookup(web.url)

    retried(lambda: step.apply(Host()), step.retry_seconds)

    assert step.check(Host()) == Fine(f"IMDS says {SIZE}")
    assert step.retry_seconds >= 70  # Azure's longest update of a host.


def test_an_outage_is_a_brief_warning_where_the_hardware_settles_the_choice(web, monkeypatch):
    monkeypatch.setattr(size_lookup, "_BRIEF_ATTEMPT_SECONDS", 0.05)
    web.answers = [endless(b"HTTP/1.1 200 OK\r\n", b"A: b\r\n", pause=0.01)]
    step = lookup(web.url, enabled="auto")

    failure = failure_of(step)

    assert (failure.cause.code, failure.severity) == (234, "warning")
    assert "in 0.05 s" in failure.message
    assert step.retry_seconds < 5
    assert "cuda" in [each.id for each in planned(AZURE).steps]


def test_the_last_answer_serves_a_later_boot_but_not_after_a_resize(web, tmp_path, monkeypatch):
    root = make_host(tmp_path / "root", files={"proc/sys/kernel/random/boot_id": "later"})
    fingerprint = identity.machine
    web.answers = [ANSWER]
    with monkeypatch.context() as first_boot:
        first_boot.setattr(pci_bus, "gpus", lambda: pci_bus.nvidia_devices(root)[0])
        first_boot.setattr(identity, "machine", lambda gpus=None: fingerprint(root, gpus))
        lookup(web.url).apply(Host())
    write_tree(root, {str(paths.STATE)[1:]: paths.STATE.read_text()})
    assert inventory.gather(root).size == SIZE

    add_card(root, "0002:00:00.0")

    assert inventory.gather(root).size is None
