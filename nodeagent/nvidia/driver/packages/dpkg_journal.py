"""Finishes an install of the agent's that was cut off so late that no other step misses a package."""

from dataclasses import dataclass

from nodeagent.engine.step import Drifted, Fine, Verdict, held
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.status import Milestone
from nodeagent.nvidia.driver.packages.recipes import is_of_driver
from nodeagent.nvidia.host import Host, HostStep
from nodeagent.system.packages import apt
from nodeagent.system.stored import state

_OWN_PACKAGE = "nodeagent"


@dataclass(frozen=True, kw_only=True)
class DpkgJournalMerged(HostStep):
    """The GPUs work without it, but apt refuses all work on the host until it holds."""

    id: str = "dpkg-journal"
    summary: str = "dpkg's journal"
    milestone: Milestone = "none"
    manager: apt.Apt
    cause = Cause.PACKAGE_INSTALL_FAILED
    backoff = 60

    def check(self, host: Host) -> Verdict:
        interrupted = apt.interrupted_packages()
        if not interrupted:
            return Fine("no dpkg run has been left unfinished")
        record = state.load()
        ours = interrupted & (record.packages | record.held | {_OWN_PACKAGE})
        if record.driver:  # An upgrade also changes and removes packages that the agent did not add.
            ours |= set(filter(is_of_driver, interrupted))
        if ours:
            return Drifted(f"dpkg was interrupted in a change of {min(ours)}, and apt refuses to work")
        why = (
            f"dpkg was interrupted in a change of {min(interrupted)}, which is not the agent's package; "
            "apt refuses to work until you run `dpkg --configure -a`"
        )
        return held(Failure(self.cause, why), poll=10)

    def apply(self, host: Host) -> None:
        with self.manager.session(finish_first=False):
            try:
                self.manager.merge_journal()
            except Failure as failure:
                why = f"`dpkg --configure -a` could not finish an interrupted run: {failure.message}"
                raise Failure(failure.cause, why, transient=failure.transient) from None
