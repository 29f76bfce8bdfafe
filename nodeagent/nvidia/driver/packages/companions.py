"""Packages that go with the driver, each set in a transaction of its own so that it fails by itself."""

from dataclasses import dataclass

from nodeagent.engine.step import Drifted, Fine, Verdict
from nodeagent.model.errors import Cause, Failure
from nodeagent.nvidia.driver import driverfiles
from nodeagent.nvidia.driver.packages.transactions import (
    Want,
    build_module,
    build_tools,
    cache_first,
    clear_torn,
    headers,
    install,
    unavailable,
    vetted,
)
from nodeagent.nvidia.host import Host, HostStep, PendingInstall
from nodeagent.system import disk
from nodeagent.system.packages.contract import Manager, Origin, Request, Transaction, upstream
from nodeagent.system.units import systemd


def _hold_with_driver(manager: Manager, added: frozenset[str]) -> None:
    """Otherwise the driver's step would do it later, as a repair that takes the node out of `ready`."""
    version = driverfiles.find_driver(kernel=None).library
    if not (names := [name for name in manager.unheld(version) if name in added]):
        return
    if any(each.held and upstream(each.version) == version for each in manager.installed().values()):
        manager.hold(names)


@dataclass(frozen=True, kw_only=True)
class Installed(HostStep):
    manager: Manager | None  # None where the OS has no such packages, and they must be there already.
    wants: tuple[Want, ...]
    origin: Origin = "any"
    # Set for one package that must have the driver's full version: the other names that it may have.
    locked: tuple[str, ...] | None = None
    versions: tuple[
        tuple[str, str], ...
    ] = ()  # Packages that must have one exact version, with that version.
    builds_for: str | None = None
    units: tuple[str, ...] = ()  # Their packages enable them, and at boot they would start before the driver.
    in_image: bool = True  # False for packages that need a driver which an image only caches.

    cause = Cause.PACKAGE_INSTALL_FAILED

    def missing(self) -> list[str]:
        installed = self.manager.installed() if self.manager else {}
        driver = driverfiles.find_driver().library if self.locked is not None else None

        def is_behind(name: str) -> bool:
            if exact := dict(self.versions).get(name):
                return name not in installed or installed[name].version != exact
            return bool(driver and name in installed and upstream(installed[name].version) != driver)

        return [want.package for want in self.wants if want.is_missing(installed) or is_behind(want.package)]

    def check(self, host: Host) -> Verdict:
        if not (missing := self.missing()):
            if enabled := list(filter(systemd.is_enabled, self.units)):
                return Drifted(f"{enabled[0]} must not start by itself")
            return Fine(f"{', '.join(want.package for want in self.wants)} installed")
        if not self.manager:
            raise Failure(Cause.NO_DRIVER_FOR_OS, f"this OS has no package for {', '.join(missing)}")
        return Drifted(f"installing {', '.join(missing)}")

    def apply(self, host: Host) -> None:
        if self.manager and self.missing():
            self.install_with(self.manager)
        for unit in self.units:
            systemd.set_enabled(unit, False)

    def for_image(self) -> HostStep | None:
        return self if self.in_image else None

    def refuse_if_absent(self) -> None:
        if not self.manager:
            self.check(Host())

    def pending_install(self) -> PendingInstall | None:
        if not self.manager or self.milestone == "none" or not self.missing():
            return None
        follows_driver = self.locked is not None
        return PendingInstall(manager=self.manager, rehearse=self.rehearse, follows_driver=follows_driver)

    def rehearse(self) -> Transaction:
        """Works out the install and changes nothing. Raises the failure that `apply` would meet."""
        assert self.manager
        with self.manager.rehearsal() as manager:
            _, transaction = cache_first(manager, lambda each: self._vetted(each, self._resolve(each)))
        return transaction

    def install_with(self, manager: Manager) -> None:
        def prepare(each: Manager) -> tuple[Request, Transaction]:
            request = self._resolve(each)
            clear_torn(each)
            return request, self._vetted(each, request)

        with manager.session():
            chosen, (request, transaction) = cache_first(manager, prepare)
            install(chosen, request, transaction)
            _hold_with_driver(chosen, transaction.added)
            if self.builds_for and self.missing():
                build_module(chosen, self.builds_for)

    def _vetted(self, manager: Manager, request: Request) -> Transaction:
        return vetted(manager, request, may_change=request.exact)

    def _resolve(self, manager: Manager) -> Request:
        disk.require(disk.COMPANIONS)
        index = manager.update()
        offers = {name: manager.offered(name, self.origin) for name in self.missing()}
        if self.builds_for:
            tools = (Want("dkms", ("dkms",)), headers(manager, self.builds_for))
            names = [tool.package for tool in tools if tool.is_missing(manager.installed())]
            offers |= {name: manager.offered(name) for name in names + build_tools(manager, self.builds_for)}
        offers |= {name: found for name in self.locked or () if (found := manager.offered(name))}
        absent = [name for name, versions in offers.items() if not versions]
        if absent and not (self.locked and any(offers.values())):
            raise unavailable(manager, index, self.cause, absent)
        return self._request(offers)

    def _request(self, offers: dict[str, list[str]]) -> Request:
        if self.locked is None:
            exact = {name: versions[0] for name, versions in offers.items() if self.origin != "any"}
            exact |= {name: version for name, version in self.versions if name in offers}
            return Request(
                exact=exact, newest=[n for n in offers if n not in exact], builds_for=self.builds_for
            )
        driver = driverfiles.find_driver().library
        for name, versions in offers.items():
            if fitting := [version for version in versions if upstream(version) == driver]:
                return Request(exact={name: fitting[0]}, driver=driver)
        has = [f"{name} has {', '.join(map(upstream, each[:5])) or 'none'}" for name, each in offers.items()]
        raise Failure(Cause.NO_MATCHING_VERSION, f"driver {driver} is installed, but {'; '.join(has)}")
