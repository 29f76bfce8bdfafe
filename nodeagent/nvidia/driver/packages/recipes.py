"""The ways of getting a driver from packages, and the choice among what is on offer."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from nodeagent.model.facts import branch_of, satisfies, version_key
from nodeagent.system.packages.contract import Manager, Origin, Package, upstream

_DRIVER_VERSION = r"[1-9][0-9]{2,3}(\.[0-9]+){1,2}"
Offers = dict[str, dict[str, str]]  # For each package, its own version by driver version.


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The packages that make up one kind of driver install: precompiled, or built by DKMS."""

    module: str  # May hold {kernel}.
    userspace: tuple[str, ...]
    unversioned: tuple[str, ...]
    fabric_manager: str
    precompiled: bool
    origin: Origin
    # Features' packages that a new driver must come with. Their own steps add them to an installed one.
    companions: tuple[str, ...] = field(default=(), compare=False)

    def module_for(self, kernel: str) -> str:
        """The name of the package that has the kernel module."""
        return self.module.replace("{kernel}", kernel)

    def names(self, kernel: str) -> list[str]:
        """The driver's own packages, with the kernel module first."""
        return [self.module_for(kernel), *self.userspace]

    def offers(self, manager: Manager, names: list[str], kernel: str) -> Offers:
        """The versions that the repositories have of each of these packages."""
        offers = {}
        for name in names:
            if self.precompiled and name == self.module_for(kernel):
                offers[name] = manager.precompiled(name, kernel)
            else:
                # Of several packages of one driver version, the first on offer wins.
                offered = reversed(manager.offered(name, self.origin))
                offers[name] = {upstream(version): version for version in offered}
        return offers


@dataclass(frozen=True)
class Versions:
    """The driver versions that will do."""

    wanted: str  # A branch or a full version.
    # Where the OS builds only some branches for each kernel, those that the GPUs can run will do as well.
    tolerated: range = range(0)

    def accept(self, version: str) -> bool:
        if not version[:1].isdigit():
            return False
        return satisfies(version, self.wanted) or branch_of(version) in self.tolerated

    def accept_any(self, versions: Iterable[str]) -> bool:
        return any(self.accept(version) for version in versions)

    def best(self, offers: Offers, installed: str | None) -> str | None:
        """A driver version that every package has: the installed one, or else the newest that is wanted."""

        def preference(version: str) -> tuple[object, ...]:
            return version == installed, satisfies(version, self.wanted), version_key(version)

        shared = set.intersection(*(set(versions) for versions in offers.values()))
        return max(filter(self.accept, shared), key=preference, default=None)


def is_of_driver(package: str) -> bool:
    """Whether a package's name shows that it is part of the driver.

    Ubuntu has kernels with nvidia in their names, and Azure Linux a driver without.
    """
    if re.search("container|plugin|dra-driver|repos", package):
        return False
    prefixes = (
        "(lib|kmod-|xserver-xorg-video-|linux-(modules|objects|signatures)-)?nvidia|libnvsdm|libxnvctrl"
    )
    return bool(re.match(f"{prefixes}|libcuda1$|cuda(-drivers|-open|$)", package))


def driver_packages(installed: dict[str, Package]) -> set[str]:
    """The installed packages that are the driver's, by their name or by their source.

    On Debian, libnvcuvid1, firmware-nvidia-gsp and others show it only in their source's name. So do
    Ubuntu's NVIDIA kernels, but those have no driver's version.
    """
    return {
        name
        for name, package in installed.items()
        if is_of_driver(name)
        or ("nvidia" in package.source and re.fullmatch(_DRIVER_VERSION, upstream(package.version)))
    }
