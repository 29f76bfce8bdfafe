"""The toolkit and fabric manager from the aks-gpu container image, which AKS's Ubuntu images hold.

A node of an isolated cluster can reach no repository of NVIDIA's, so this is its only source of the two.
"""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from nodeagent.engine.step import Drifted, Fine, Verdict
from nodeagent.kube.runtimes import cached_images
from nodeagent.model import paths
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.facts import version_key
from nodeagent.nvidia.host import Host, HostStep
from nodeagent.system import disk, files, programs
from nodeagent.system.packages.contract import Manager
from nodeagent.system.stored import state
from nodeagent.system.units import jobs

# With the registry, because the image's files are run as root. AKS gives a mirror's copy this name too.
_IMAGE = r"mcr\.microsoft\.com/aks/aks-gpu-cuda(?:-lts)?:(?P<version>[0-9.]+)-\S+"
PAYLOAD = PurePosixPath("/opt/gpu")
_DEBS = paths.PROGRAMS.parent / "downloads"  # One of the /opt/*/downloads that make up the package cache.
_UNPACKED = paths.DOWNLOADS / "aks-gpu"
_FABRIC_MANAGER_INSTALL = "aks-fabric-manager"


def cached_versions() -> dict[str, str]:
    """The digest of each aks-gpu image that containerd has, by its driver's version."""
    versions = {}
    for name, digest in cached_images.digests().items():
        if match := re.fullmatch(_IMAGE, name):
            versions[match["version"]] = digest
    return versions


def as_warning(failure: Failure) -> Failure:
    """Turn a failure to use the cached image into a warning that the repositories are used instead."""
    message = f"{failure.message}; the repositories are used instead"
    return Failure(failure.cause, message, transient=failure.transient, severity="warning")


@dataclass(frozen=True, kw_only=True)
class AksImageUnpacked(HostStep):
    """Takes the toolkit and fabric manager from the cached image, where the host lacks them.

    Its failures only warn, because the next step can still get the same software from the repositories.
    """

    id: str = "aks-gpu-image"
    summary: str = "AKS's aks-gpu image"
    manager: Manager
    toolkit: bool
    fabric_manager_for: str | None  # The adopted driver's version, where that driver needs fabric manager.
    driver_is_adopted: bool = field(compare=False)
    cause = Cause.CACHED_PACKAGE_MISSING

    def _lacks_toolkit(self) -> bool:
        return self.toolkit and not (programs.find("nvidia-ctk") or any(_DEBS.glob("*.deb")))

    def _lacks_fabric_manager(self) -> bool:
        if not self.fabric_manager_for:
            return False
        return state.is_unfinished(_FABRIC_MANAGER_INSTALL) or not programs.find("nv-fabricmanager")

    def _useful_image(self) -> str | None:
        """The digest of a cached image that has something that the host lacks."""
        if not (self._lacks_toolkit() or self._lacks_fabric_manager()):
            return None
        images = cached_versions()
        if self.fabric_manager_for in images:
            return images[self.fabric_manager_for]
        if images and self._lacks_toolkit():
            return images[max(images, key=version_key)]
        return None

    def has_work(self) -> bool:
        try:
            return bool(self._useful_image())
        except Failure as failure:
            raise as_warning(failure) from None

    def supplies_driver_packages(self) -> bool:
        return self.driver_is_adopted and self.has_work()

    def check(self, host: Host) -> Verdict:
        if self.has_work():
            return Drifted("unpacking AKS's cached aks-gpu image")
        return Fine("nothing more is taken from it")

    def apply(self, host: Host) -> None:
        try:
            if image := self._useful_image():
                with self.manager.session():
                    self._take_from(image)
            if self._useful_image():
                raise Failure(self.cause, "the aks-gpu image lacks the toolkit or fabric manager")
        except (Failure, OSError) as error:
            raise as_warning(Failure.of(error)) from None

    def _take_from(self, image: str) -> None:
        fabric_manager = f"fabricmanager-linux-{os.uname().machine}-{self.fabric_manager_for}"

        def place(path: PurePosixPath) -> Path | None:
            is_deb = path.parent == PAYLOAD and path.suffix == ".deb"
            if is_deb or path.is_relative_to(PAYLOAD / fabric_manager):
                return _UNPACKED / path.relative_to(PAYLOAD)
            return None

        disk.require(disk.COMPANIONS)
        files.remove(_UNPACKED)
        cached_images.copy_out(image, place)
        if self._lacks_toolkit():
            _publish_debs(sorted(_UNPACKED.glob("*.deb")))
        installer = _UNPACKED / fabric_manager / "sbin/fm_run_package_installer.sh"
        if self._lacks_fabric_manager() and installer.exists():
            self._install_fabric_manager(installer)
        files.remove(_UNPACKED)

    def _install_fabric_manager(self, installer: Path) -> None:
        state.mark_unfinished(_FABRIC_MANAGER_INSTALL)
        command = ["bash", str(installer)]
        result = jobs.run(self.manager.job, [command], self.manager.job_seconds, ["SYSTEMD_OFFLINE=1"])
        if not result.ok:
            raise Failure(Cause.PACKAGE_INSTALL_FAILED, result.why)
        state.mark_finished(_FABRIC_MANAGER_INSTALL)


def _publish_debs(debs: list[Path]) -> None:
    """Moves the debs into the package cache as one, so that a power cut cannot leave half of the toolkit."""
    unfinished = _DEBS.with_suffix(".new")
    files.remove(unfinished)
    for deb in debs:
        files.write(unfinished / deb.name, deb.read_bytes())
    if debs:
        files.remove(_DEBS)
        unfinished.rename(_DEBS)
