"""The ways of getting a driver from packages, and the choice among what is on offer."""

import re
from dataclasses import dataclass, field

from nodeagent.model.facts import branch_of, satisfies, version_key
from nodeagent.system.packages.contract import Manager, Origin, Package, upstream

_DRIVER_VERSION = r"[1-9][0-9]{2,3}(\.[0-9]+){1,2}"
Offers = dict[str, dict[str, str]]  # For each package, its own version by driver version.


@dataclass(frozen=True, kw_only=True)
class Recipe:
    module: str  # May hold {kernel}.
    userspace: tuple[str, ...]
    unversioned: tuple[str, ...]
    fabric_manager: str
    precompiled: bool
    origin: Origin
    # Features' packages that a new driver must come with. Their own steps add them to an installed one.
    companions: tuple[str, ...] = field(default=(), compare=False)

    def names(self, kernel: str) -> list[str]:
        return [self.module.replace("{kernel}", kernel), *self.userspace]

    def offers(self, manager: Manager, names: list[str], kernel: str) -> Offers:
        return {
            name: manager.precompiled(name, kernel)
            if self.precompiled and name == self.names(kernel)[0]
            else {upstream(version): version for version in reversed(manager.offered(name, self.origin))}
            for name in names
        }


@dataclass(frozen=True)
class Versions:
    wanted: str  # A branch or a full version.
    # Where the OS builds only some branches for each kernel, those that the GPUs can run will do as well.
    tolerated: range = range(0)

    def accept(self, version: str) -> bool:
        return version[:1].isdigit() and (
            satisfies(version, self.wanted) or branch_of(version) in self.tolerated
        )

    def best(self, offers: Offers, installed: str | None) -> str | None:
        """A driver version that every package has: the installed one, or else the newest that is wanted."""
        shared = filter(self.accept, set.intersection(*map(set, offers.values())))
        return max(
            shared, key=lambda v: (v == installed, satisfies(v, self.wanted), version_key(v)), default=None
        )


def is_of_driver(package: str) -> bool:
    """Ubuntu has kernels with nvidia in their names, and Azure Linux a driver without."""
    if re.search("container|plugin|dra-driver|repos", package):
        return False
    prefixes = (
        "(lib|kmod-|xserver-xorg-video-|linux-(modules|objects|signatures)-)?nvidia|libnvsdm|libxnvctrl"
    )
    return bool(re.match(f"{prefixes}|libcuda1$|cuda(-drivers|-open|$)", package))


def driver_packages(installed: dict[str, Package]) -> set[str]:
    """Those of the installed packages that are the driver's, by their name or by their source.

    On Debian, libnvcuvid1, firmware-nvidia-gsp and others show it only in their source's name. So do
    Ubuntu's NVIDIA kernels, but those have no driver's version.
    """
    return {
        name
        for name, package in installed.items()
        if is_of_driver(name)
        or ("nvidia" in package.source and re.fullmatch(_DRIVER_VERSION, upstream(package.version)))
    }
