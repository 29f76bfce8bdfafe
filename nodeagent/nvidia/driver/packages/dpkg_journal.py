"""Finishes an install of the agent's that was cut off so late that no other step misses a package."""

from dataclasses import dataclass

from nodeagent.engine.step import Drifted, Fine, Verdict
from nodeagent.model.errors import Cause
from nodeagent.model.status import Milestone
from nodeagent.nvidia.driver.packages.recipes import is_of_driver
from nodeagent.nvidia.host import Host, HostStep
from nodeagent.system.packages import apt
from nodeagent.system.stored import state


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
        record = state.load()
        ours = interrupted & (record.packages | record.held)
        if record.driver:  # An upgrade also changes and removes packages that the agent did not add.
            ours |= set(filter(is_of_driver, interrupted))
        if ours:
            return Drifted(f"dpkg was cut off in a change of {min(ours)}, and apt refuses to work")
        return Fine("no install of the agent's is unfinished")

    def apply(self, host: Host) -> None:
        with self.manager.session():
            pass  # Every session begins by finishing such a run.
