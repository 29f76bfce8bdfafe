"""A GRID driver from Azure's runfile."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NoReturn
from urllib.parse import unquote, urlsplit

from nodeagent.config.schema import Runfile
from nodeagent.engine.step import Drifted, Fine, Verdict
from nodeagent.model import paths
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.facts import Module, Release, satisfies
from nodeagent.model.log import note
from nodeagent.nvidia.driver import baked, driverfiles, replacement
from nodeagent.nvidia.driver.contract import DriverSource, Staging
from nodeagent.nvidia.driver.packages import toolchain
from nodeagent.nvidia.driver.packages.recipes import driver_packages
from nodeagent.nvidia.driver.packages.transactions import build_tools, install, vetted
from nodeagent.nvidia.driver.users import DriverUsers
from nodeagent.nvidia.host import Host, HostStep
from nodeagent.system import disk, files, kernel, programs
from nodeagent.system.packages.contract import Manager, Request, matching_lines
from nodeagent.system.stored import state
from nodeagent.system.units import jobs
from nodeagent.system.web import http

_JOB = "nodeagent-runfile.service"
_CHECK_SECONDS = 300
_UNINSTALL_SECONDS = 1800
# The runfile unpacks its installer into $TMPDIR and runs it there. Hardened hosts mount /tmp noexec.
_WORK_DIRECTORIES = (paths.STATE.parent / "runfile", paths.PROGRAMS.parent / "runfile")


def work_directory() -> Path:
    """A place from which the runfile can run its installer."""
    for directory in _WORK_DIRECTORIES:
        if disk.allows_programs(directory):
            return directory
    places = " and ".join(map(str, _WORK_DIRECTORIES))
    raise Failure(Cause.FILE_ACCESS_FAILED, f"the runfile cannot run, because {places} are mounted noexec")


def installer_environment(directory: Path) -> list[str]:
    """The variables for NVIDIA's installer. Unlike DKMS, it does not look for the kernel's compiler."""
    environment = ["SYSTEMD_OFFLINE=1", f"TMPDIR={directory}"]
    if (compiler := toolchain.compiler(os.uname().release)) and programs.find(compiler):
        environment.append(f"CC={compiler}")
    return environment


def _downloaded(version: str) -> Path:
    return paths.DOWNLOADS / f"grid-{version}.run"


def prune(needed: Collection[str]) -> None:
    """Remove the downloads, whole or partial, that install none of these drivers."""
    for name in files.listing(paths.DOWNLOADS) or []:
        named = re.match(r"grid-([0-9][0-9.]*)\.run", name)  # A version or a branch.
        if named and not any(satisfies(driver, named[1]) for driver in needed):
            files.remove(paths.DOWNLOADS / name)


def _is_from_agents_runfile() -> bool:
    """Whether the agent's runfile brought the driver that is there, or what is left of one."""
    if not (recorded := state.load().driver):
        return False
    found = driverfiles.find_driver()
    if not found.library:
        return True
    # The record names the new version from the moment that an upgrade begins to install it.
    return found.grid and (satisfies(found.library, recorded) or _downloaded(found.library).exists())


def uninstall() -> None:
    """Run NVIDIA's uninstaller, unless the driver is somebody else's."""
    if not (programs.find("nvidia-uninstall") and _is_from_agents_runfile()):
        return
    result = jobs.run(_JOB, [["nvidia-uninstall", "--silent"]], _UNINSTALL_SECONDS)
    if not result.ok:
        why = f"nvidia-uninstall failed: {result.why}; remove the cause, or use --keep-driver"
        raise Failure(Cause.PACKAGE_INSTALL_FAILED, why)


@dataclass(frozen=True, kw_only=True)
class RunfileInstalled(DriverSource):
    id: str = "driver-runfile"
    summary: str = "GRID runfile"
    users: DriverUsers
    runfile: Runfile
    wanted: str
    module: Module
    forbidden: tuple[Runfile, ...]  # The built-in ones, where sources.offline is set.
    manager: Manager
    old_driver_can_serve: bool = field(compare=False)
    cache_only: bool = False
    cause = Cause.PACKAGE_INSTALL_FAILED

    @property
    def reachable(self) -> bool:
        return self.runfile not in self.forbidden

    @property
    def file(self) -> Path:
        if self.runfile.url.startswith("file:"):
            return Path(unquote(urlsplit(self.runfile.url).path))
        return _downloaded(self.runfile.version)

    def check(self, host: Host) -> Verdict:
        if self.cache_only:
            if self.file.exists():
                return Fine(f"{self.file} is cached")
            return Drifted("the runfile is not cached")
        found = driverfiles.find_driver()
        module = found.on_disk
        module_fits = module and module.kind == self.module and module.version == found.library
        is_wanted_grid = found.grid and found.library and satisfies(found.library, self.wanted)
        if module_fits and is_wanted_grid and not state.is_unfinished(_JOB):
            return Fine(f"GRID {found.library} is installed")
        return Drifted(f"GRID {self.runfile.version} is not installed")

    def apply(self, host: Host) -> None:
        with replacement.reporting(self.old_driver_can_serve, _JOB):
            jobs.adopt(_JOB, self.manager.job_seconds)
            disk.require(disk.DRIVER)
            self._download()
            if not self.cache_only:
                disk.require({str(work_directory()): disk.RUNFILE_MIB})
                self._install_build_tools()
                self._make_way()
                self._install()

    def for_image(self) -> HostStep:
        """Only the download, because the installer builds for the running kernel."""
        return replace(self, cache_only=True)

    def stage(self, staging: Staging) -> Release:
        if staging.keep_old:
            old = staging.old_runfile
            if not old or (old in self.forbidden and not _downloaded(old.version).exists()):
                why = f"sources.runfiles has no GRID {staging.old.driver} to go back to"
                raise replacement.no_way_back(why, staging.target.driver)
            self._cache(old)
        self._cache(self.runfile)
        return Release(self.runfile.version)

    def _cache(self, runfile: Runfile) -> None:
        download = replace(self, runfile=runfile, cache_only=True, old_driver_can_serve=False)
        host = Host()
        if isinstance(download.check(host), Drifted):
            download.apply(host)
        # The install checks this too, but by then the old driver is unloaded.
        result = programs.run("sh", str(download.file), "--check", seconds=_CHECK_SECONDS)
        if result.code:  # A check that runs out of time has no code, and shows no damage.
            download._reject_file(result.why)

    def _reject_file(self, why: str) -> NoReturn:
        """Raise Failure for a corrupt runfile. One that was downloaded is removed, to be fetched anew."""
        if self.file.is_relative_to(paths.DOWNLOADS):
            os.unlink(self.file)
        raise Failure(Cause.DOWNLOAD_FAILED, f"{self.runfile.url} is corrupt: {why}")

    def rehearse_download(self) -> None:
        if isinstance(self.check(Host()), Fine):
            return
        self._require_source()
        disk.require({str(work_directory()): disk.RUNFILE_MIB})
        if kernel.has_loaded("nvidia") and os.geteuid() == 0:  # Only root can see who has the GPUs open.
            self.users.refuse_if_busy()

    def _require_source(self) -> None:
        can_download = self.reachable and not self.runfile.url.startswith("file:")
        if not self.file.exists() and not can_download:
            raise Failure(Cause.CACHED_PACKAGE_MISSING, f"there is no {self.file}")

    def _install_build_tools(self) -> None:
        manager = self.manager
        release = os.uname().release
        if not toolchain.missing_tools(release):
            return
        with manager.session():
            manager.update()
            if names := build_tools(manager, release):
                request = Request(newest=names)
                install(manager, request, vetted(manager, request))

    def _download(self) -> None:
        path = self.file
        url = self.runfile.url
        cause = Cause.DOWNLOAD_FAILED
        self._require_source()
        if not path.exists():
            note(f"downloading {url}")
            http.download(partial(http.opened, url, cause), path, cause, self.runfile.sha256)

    def _make_way(self) -> None:
        """Take the old driver out. The installer itself replaces a runfile's, but not a package's."""
        if kernel.has_loaded("nvidia"):
            self.users.unload()
        baked.remove(self.users)
        if (library := driverfiles.library()) and self.manager.owns(library):
            with self.manager.session():
                self.manager.update()
                request = Request(remove=sorted(driver_packages(self.manager.installed())))
                vetted(self.manager, request, may_change=None, may_remove=True)
                self.manager.carry_out(request)

    def _install(self) -> None:
        state.update(driver=self.runfile.version)
        state.mark_unfinished(_JOB)
        command = ["sh", str(self.file), "--silent", "--dkms", f"--kernel-module-type={self.module}"]
        directory = work_directory()
        directory.mkdir(parents=True, exist_ok=True)
        result = jobs.run(_JOB, [command], self.manager.job_seconds, installer_environment(directory))
        files.remove(directory)
        if why := matching_lines(result.errors, "(?i)Error in (check ?sums|MD5)"):
            self._reject_file(why)
        if not result.ok:
            raise Failure(self.cause, matching_lines(result.errors, "ERROR") or result.why)
        state.mark_finished(_JOB)
