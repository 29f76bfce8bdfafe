"""What becomes of containerd's file when an edit of the agent's does not work. The files are real."""

from functools import partial
from types import SimpleNamespace

import pytest

from nodeagent.kube import canary, cri, kubelet
from nodeagent.kube.runtimes import containerd, containerd_change, containerd_edits
from nodeagent.kube.runtimes.containerd_change import Futile
from nodeagent.kube.runtimes.containerd_config import Configuration
from nodeagent.model import paths
from nodeagent.model.errors import Cause, Failure
from nodeagent.system.stored import state
from nodeagent.system.units import systemd

OLD = "version = 2\n"
NEW = OLD + '[plugins."io.containerd.grpc.v1.cri"]\nenable_cdi = true\n'
THEIRS = NEW + "# An operator was here.\n"


class Service:
    """containerd, which reads its file only when it starts."""

    def __init__(self, path):
        self.path = path
        path.write_text(OLD)
        self.handlers = self.configuration().runtimes()
        self.starts = []
        self.fault = None  # What goes wrong while it runs with any text but OLD.
        self.harm = None
        self.unfinished = set()

    def configuration(self):
        return Configuration(self.path, (1, 7, 24))

    def suffers(self, fault):
        runs_with_edit = bool(self.starts) and self.starts[-1] != OLD
        return runs_with_edit and self.fault == fault

    def start(self, *_, **__):
        self.starts.append(self.path.read_text())
        if not self.suffers("ignores the file"):
            self.handlers = self.configuration().runtimes()

    def unit(self, name):
        if self.suffers("exits"):
            return systemd.Unit(name, True, "failed", "failed", False)
        return systemd.Unit(name, True, "active", "running", False)

    def ask(self, _):
        if any(self.suffers(fault) for fault in ("exits", "loads no CRI", "never answers")):
            return None
        return SimpleNamespace(handlers=self.handlers)


@pytest.fixture
def service(tmp_path, monkeypatch):
    service = Service(tmp_path / "config.toml")
    backup = tmp_path / "backup.json"
    for module, name, fake in [
        (paths, "CONTAINERD_BACKUP", backup),
        (paths, "CONTAINERD_ORIGINAL", tmp_path / "original.json"),
        (containerd_edits, "undo", partial(containerd_edits.undo, backup)),
        (containerd_change, "CRI_SECONDS", 0),
        (containerd, "configuration", service.configuration),
        (containerd, "why_invalid", lambda _: None),
        (containerd, "why_no_restart", lambda has_pods: service.harm),
        (kubelet, "find", lambda: None),
        (systemd, "start", service.start),
        (systemd, "unit", service.unit),
        (systemd, "reset_start_limit", lambda _: None),
        (systemd, "exit_summary", lambda _: "it exited with status 1"),
        (cri, "ask", service.ask),
        (cri, "load_error", lambda _: "a bad option" if service.suffers("loads no CRI") else None),
        (
            canary,
            "why_no_plain_container",
            lambda _: "runc fails" if service.suffers("runs nothing") else None,
        ),
        (state, "is_unfinished", lambda name: name in service.unfinished),
        (state, "mark_unfinished", service.unfinished.add),
        (state, "mark_finished", service.unfinished.discard),
    ]:
        monkeypatch.setattr(module, name, fake)
    return service


def edit(service):
    containerd_change.edit(service.configuration().files[0], NEW)


def make_effective():
    containerd_change.make_effective("/nonexistent/containerd.sock", lambda handlers: handlers.cdi)


def test_an_edit_that_works_stays_after_one_restart(service):
    edit(service)

    make_effective()

    assert (service.path.read_text(), service.starts) == (NEW, [NEW])
    assert not containerd_edits.is_open()


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("exits", "exited with status 1"),
        ("loads no CRI", "could not load its CRI plugin: a bad option"),
        ("never answers", "does not answer"),
        ("ignores the file", "does not follow the edited file"),
        ("runs nothing", "no container starts: runc fails"),
    ],
)
def test_an_edit_that_breaks_containerd_is_taken_back_and_containerd_restarted(service, fault, words):
    service.fault = fault
    edit(service)

    with pytest.raises(Failure, match=words):
        make_effective()

    assert (service.path.read_text(), service.starts) == (OLD, [NEW, OLD])
    assert not containerd_edits.is_open()
    assert not service.unfinished


def test_an_edit_that_containerd_refuses_never_reaches_a_restart(service, monkeypatch):
    monkeypatch.setattr(containerd, "why_invalid", lambda _: "an unknown key")

    with pytest.raises(Futile, match="the old one is back: an unknown key"):
        edit(service)

    assert (service.path.read_text(), service.starts) == (OLD, [])
    assert not containerd_edits.is_open()


def test_a_file_that_somebody_has_changed_since_the_edit_is_not_taken_back(service):
    service.fault = "exits"
    edit(service)
    service.path.write_text(THEIRS)

    with pytest.raises(Failure, match="exited with status 1"):
        make_effective()

    assert (service.path.read_text(), service.starts) == (THEIRS, [THEIRS])
    assert not containerd_edits.is_open()


def test_the_old_file_comes_back_with_no_restart_where_one_would_end_pods(service):
    service.fault = "runs nothing"
    edit(service)
    service.start()
    service.harm = "a restart would end all pods"

    with pytest.raises(Futile, match="the old file is back, but a restart would end all pods") as raised:
        make_effective()

    assert raised.value.cause is Cause.RESTART_OWED
    assert (service.path.read_text(), service.starts) == (OLD, [NEW])
