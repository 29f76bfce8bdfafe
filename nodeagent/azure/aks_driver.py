"""The driver from the installer in AKS's cached aks-gpu image, where no suitable driver is baked in."""

import os
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from nodeagent.azure import aks_cache
from nodeagent.engine.step import Drifted, Fine, Verdict
from nodeagent.kube.runtimes import cached_images
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.facts import Module, satisfies, version_key
from nodeagent.nvidia.driver import baked, driverfiles, runfile
from nodeagent.nvidia.driver.users import DriverUsers
from nodeagent.nvidia.host import Host, HostStep
from nodeagent.system import disk, files, kernel, programs
from nodeagent.system.packages.contract import Manager, matching_lines
from nodeagent.system.stored import state
from nodeagent.system.units import jobs

_INSTALL = "aks-driver"  # Marked as unfinished while the installer runs.


@dataclass(frozen=True, kw_only=True)
class AksDriverInstalled(HostStep):
    """Does what AKS does at boot. The next plan finds the result, and adopts it.

    Its failures only warn, because the next step can still install a driver from the repositories.
    """

    id: str = "aks-gpu-driver"
    summary: str = "driver of AKS's image"
    manager: Manager
    wanted: str  # A branch or a full version.
    module: Module
    needed: bool  # False once a driver is adopted. Only an interrupted install is then made again.
    driver_is_adopted: bool = field(compare=False)
    users: DriverUsers
    cause = Cause.PACKAGE_INSTALL_FAILED

    def _is_due(self) -> bool:
        library = driverfiles.library()
        if state.is_unfinished(_INSTALL):
            package_has_taken_over = library and self.manager.owns(library)
            return not package_has_taken_over
        agent_has_chosen_packages = state.load().driver is not None
        if not self.needed or agent_has_chosen_packages:
            return False
        return not library or baked.is_in_the_way()

    def _useful_image(self) -> tuple[str, str] | None:
        """The driver version and the digest of the cached image to install from, if there is work to do."""
        can_build = programs.find("dkms") and os.path.exists(f"/lib/modules/{os.uname().release}/build")
        if not (can_build and self._is_due()):
            return None
        images = aks_cache.cached_versions()
        suitable = [version for version in images if satisfies(version, self.wanted)]
        if not suitable:
            return None
        newest = max(suitable, key=version_key)
        return newest, images[newest]

    def has_work(self) -> bool:
        try:
            return bool(self._useful_image())
        except Failure as failure:
            raise aks_cache.as_warning(failure) from None

    def supplies_driver_packages(self) -> bool:
        return not self.driver_is_adopted and self.has_work()

    def check(self, host: Host) -> Verdict:
        if self.has_work():
            return Drifted(f"building the {self.module} module from AKS's cached aks-gpu image")
        return Fine("no driver is left to take from it")

    def apply(self, host: Host) -> None:
        try:
            with self.manager.session():
                if image := self._useful_image():
                    version, digest = image
                    self._install(version, digest)
        except (Failure, OSError) as error:
            failure = Failure.of(error)
            if failure.cause is Cause.INSTALL_TIMED_OUT:  # The installer is still at work.
                raise
            raise aks_cache.as_warning(failure) from None

    def _install(self, version: str, digest: str) -> None:
        directory = runfile.work_directory()
        unpacked = directory / "driver"
        source = aks_cache.PAYLOAD / f"NVIDIA-Linux-{os.uname().machine}-{version}"

        def place(path: PurePosixPath) -> Path | None:
            return unpacked / path.relative_to(source) if path.is_relative_to(source) else None

        files.remove(directory)
        disk.require(disk.DRIVER | {str(directory): disk.RUNFILE_MIB})
        cached_images.copy_out(digest, place)
        if not (unpacked / "nvidia-installer").exists():
            raise Failure(Cause.CACHED_PACKAGE_MISSING, f"the aks-gpu image has no {source}/nvidia-installer")
        if kernel.has_loaded("nvidia"):
            self.users.unload()
        baked.remove(self.users)

        state.mark_unfinished(_INSTALL)
        command = ["env", f"--chdir={unpacked}", "./nvidia-installer", "--silent", "--no-drm", "--dkms"]
        command.append(f"--kernel-module-type={self.module}")
        environment = runfile.installer_environment(directory)
        result = jobs.run(self.manager.job, [command], self.manager.job_seconds, environment)
        state.mark_finished(_INSTALL)
        files.remove(directory)
        if not result.ok:
            raise Failure(self.cause, matching_lines(result.errors, "ERROR") or result.why)
