"""Downloads a new driver, and the installed one for the way back. It changes nothing that serves."""

from dataclasses import dataclass, replace

from nodeagent.config.schema import Runfile
from nodeagent.engine.step import Drifted
from nodeagent.model import paths
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.facts import Release, satisfies
from nodeagent.nvidia.driver import driverfiles, replacement
from nodeagent.nvidia.driver.packages.install import DriverPackages
from nodeagent.nvidia.driver.runfile import RunfileInstalled
from nodeagent.nvidia.driver.sysexts import SysextsMerged
from nodeagent.nvidia.host import Host, HostStep
from nodeagent.system import files


def _cache(install: SysextsMerged | RunfileInstalled) -> None:
    step, host = replace(install, cache_only=True, stopgap=False), Host()
    if isinstance(step.check(host), Drifted):
        step.apply(host)


@dataclass(frozen=True, kw_only=True)
class Download:
    target: Release  # Its driver may be a branch.
    old: Release
    installs: tuple[HostStep, ...]  # The steps that would install the target.
    old_runfile: Runfile | None
    spared: frozenset[str]  # Other drivers whose kept packages are still needed.

    def fetch(self, keep_old: bool) -> Release:
        """Returns the release that is now on this machine's disk. Nothing is retried here."""
        staged = self._fetch(keep_old)
        for name in set(files.listing(paths.KEPT) or []) - {staged.driver, self.old.driver, *self.spared}:
            files.remove(paths.KEPT / name)
        return staged

    def _fetch(self, keep_old: bool) -> Release:
        for step in self.installs:
            if isinstance(step, DriverPackages) and step.installs_driver:
                return Release(step.stage(keep_old))
            if isinstance(step, SysextsMerged) and step.driver:
                _cache(step)
                return self.target
            if isinstance(step, RunfileInstalled):
                if keep_old:
                    self._keep_old_runfile(step)
                _cache(step)
                return Release(step.runfile.version)
        found = driverfiles.find_driver().usable
        if found and satisfies(found.version, self.target.driver):
            return Release(found.version)  # Somebody else has installed it, and it has yet to be loaded.
        why = f"driver {self.target.driver} is not installed, and here it is not the agent's to install"
        raise Failure(Cause.UPGRADE_REFUSED, why)

    def _keep_old_runfile(self, new: RunfileInstalled) -> None:
        if self.old_runfile:
            _cache(replace(new, runfile=self.old_runfile))
        else:
            why = f"sources.runfiles has no GRID {self.old.driver} to go back to"
            raise replacement.no_way_back(why, self.target.driver)
