"""kubelet stops the canary's sandbox at any moment. That must neither fail a good node nor pass a bad one."""

from types import SimpleNamespace

import pytest

from nodeagent.kube import canary
from nodeagent.kube.canary import CannotRun, NotStarted, Sight, _Interrupted
from nodeagent.kube.grants import Grant

SEEN = Sight(frozenset({"/dev/nvidia0"}), frozenset(), frozenset())
BROKEN = NotStarted("unresolvable CDI devices")
STOPPED = _Interrupted("sandbox container is not running")


def stopped_unnoticed(pid):
    return NotStarted(f"namespace path: lstat /proc/{pid}/ns/ipc: no such file or directory")


def look(monkeypatch, outcomes):
    """Each try with a GPU has the next of the outcomes. A container with no GPU works."""
    remaining = iter(outcomes)

    def try_once(grant, nodes):
        outcome = next(remaining) if grant.cdi_devices else SEEN
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    monkeypatch.setattr(canary, "_Pod", lambda runtime, handler: SimpleNamespace(look=try_once))
    return canary.look(None, Grant(cdi_devices=("nvidia.com/gpu=0",)))


@pytest.mark.parametrize(
    "before", [[STOPPED] * 7, [stopped_unnoticed(1)], [stopped_unnoticed(1), STOPPED, stopped_unnoticed(2)]]
)
def test_a_stopped_sandbox_is_tried_again(monkeypatch, before):
    assert look(monkeypatch, [*before, SEEN]) == SEEN


@pytest.mark.parametrize(
    ("outcomes", "verdict"),
    [
        ([BROKEN, BROKEN], NotStarted),
        ([BROKEN, STOPPED, stopped_unnoticed(1), BROKEN], NotStarted),
        ([NotStarted(f"hook {pid} failed") for pid in range(8)], NotStarted),
        ([STOPPED] * 7 + [stopped_unnoticed(1)], CannotRun),
    ],
)
def test_a_fault_is_believed_when_it_repeats_or_no_try_works(monkeypatch, outcomes, verdict):
    with pytest.raises(verdict):
        look(monkeypatch, outcomes)
