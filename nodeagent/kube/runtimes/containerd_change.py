"""Puts a change of containerd's files into force, and takes it back if it does not work."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from nodeagent.kube import canary, cri, kubelet
from nodeagent.kube.runtimes import containerd, containerd_edits
from nodeagent.kube.runtimes.containerd import UNIT
from nodeagent.kube.runtimes.containerd_config import Configuration, File, Runtimes
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.log import note
from nodeagent.system.stored import state
from nodeagent.system.units import systemd

CRI_SECONDS = 60
# Two steps edit containerd. Neither may take the other's change, half made, for something to repair.
turn = threading.RLock()


class Futile(Failure):
    """containerd does not work with a change, and would not at another try."""


def refuse_broken_files() -> None:
    """Raise Failure if containerd refuses its files. An open edit of the agent's is undone first."""
    if why := containerd.why_invalid(containerd.configuration()):
        fate = "which are put back" if containerd_edits.undo() else "so they are left alone"
        raise Failure(Cause.CONTAINERD_FAILED, f"containerd refuses its files, {fate}: {why}")


def has_unapplied_edit(configuration: Configuration) -> bool:
    """Whether a restart under running pods would also put somebody else's change in force.

    If that change is bad, the agent has no good file to go back to.
    """
    is_ours = containerd_edits.is_open() or state.is_unfinished(UNIT)
    serves = systemd.unit(UNIT).active and kubelet.find() is not None
    return serves and not is_ours and not containerd.started_after(configuration)


def edit(file: File, text: str) -> None:
    """Write the file's new text. If containerd refuses it, put the old text back and raise Futile."""
    containerd_edits.require_editable(file, containerd.configuration().files[0].path)
    containerd_edits.write(file, text)
    if why := containerd.why_invalid(containerd.configuration()):
        containerd_edits.undo()
        containerd_edits.close()
        raise Futile(
            Cause.CONTAINERD_FAILED, f"containerd refuses the edited file, so the old one is back: {why}"
        )


def restart_refusal() -> Failure | None:
    """The failure to report instead of restarting containerd, where a restart would do harm."""
    if harm := containerd.why_no_restart(has_pods=bool(kubelet.find())):
        return Failure(Cause.RESTART_OWED, f"its files are ready, but {harm}")
    return None


def restart(socket: str) -> cri.Runtime:
    """Restart containerd, and wait until its CRI plugin answers on the socket."""
    systemd.reset_start_limit(UNIT)  # The tries with a bad file may have used it up.
    systemd.start(UNIT, Cause.CONTAINERD_FAILED, restart=True)
    deadline = time.monotonic() + CRI_SECONDS
    while not (runtime := cri.ask(socket)):
        if not systemd.unit(UNIT).active:
            raise Failure(Cause.CONTAINERD_FAILED, systemd.exit_summary(UNIT))
        if why := cri.load_error(socket):
            raise Failure(Cause.CONTAINERD_FAILED, f"containerd could not load its CRI plugin: {why}")
        if time.monotonic() > deadline:
            raise Failure(Cause.CONTAINERD_FAILED, f"containerd's CRI plugin does not answer on {socket}")
        time.sleep(0.05)
    return runtime


def _holds_in(runtime: cri.Runtime | None, holds: Callable[[Runtimes], bool]) -> bool:
    return bool(runtime and runtime.handlers and holds(runtime.handlers))


def _starts_no_container(runtime: cri.Runtime | None) -> bool:
    with suppress(canary.CannotRun):
        return bool(runtime and canary.why_no_plain_container(runtime))
    return False


def make_effective(socket: str, holds: Callable[[Runtimes], bool]) -> None:
    """Restarts containerd unless `holds` is true of it, and tries a container.

    An edit stays open while there is no running containerd, or no image, to try it with.
    """
    runtime = cri.ask(socket)
    # A containerd that is down is started only if an interrupted restart of the agent's left it so.
    needs_restart = not _holds_in(runtime, holds) and (
        state.is_unfinished(UNIT) or systemd.unit(UNIT).running
    )
    if needs_restart and (refusal := restart_refusal()):
        raise refusal
    broken_before = needs_restart and _starts_no_container(runtime)
    try:
        if needs_restart:
            note("restarting containerd; containers keep running")
            state.mark_unfinished(UNIT)
            runtime = restart(socket)
            if not _holds_in(runtime, holds):
                raise Futile(Cause.CONTAINERD_FAILED, "containerd does not follow the edited file")
        state.mark_finished(UNIT)
        if not runtime or not containerd_edits.is_open():
            return
        if not broken_before and (why := canary.why_no_plain_container(runtime)):
            raise Futile(Cause.CONTAINERD_FAILED, f"after the change no container starts: {why}")
    except canary.CannotRun:
        return
    except Failure as failure:
        if failure.transient or not containerd_edits.is_open():
            raise
        _go_back(socket, failure)
    containerd_edits.close()


def _go_back(socket: str, failure: Failure) -> None:
    """Undo the open edit after `failure`, and restart containerd if that is safe. Always raises."""
    harm = containerd.why_no_restart(has_pods=bool(kubelet.find()))
    if not harm:
        state.mark_unfinished(UNIT)
    if not containerd_edits.undo():
        containerd_edits.close()  # Somebody has changed the file since, so it is theirs.
        raise failure
    if harm:
        containerd_edits.close()
        raise Futile(Cause.RESTART_OWED, f"{failure.message}; the old file is back, but {harm}")
    restart(socket)
    state.mark_finished(UNIT)
    containerd_edits.close()
    why = f"{failure.message}; it runs again with its old configuration"
    # A containerd that did not start may have had a passing cause, so that edit gets another try.
    if not isinstance(failure, Futile):
        raise Failure(failure.cause, why)
    raise Futile(failure.cause, why)
