"""The driver and its companions, from packages, in one transaction."""

import os
import re
from dataclasses import dataclass, field, replace

from nodeagent.engine.step import Drifted, Fine, Verdict
from nodeagent.model import events, paths
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.facts import Driver, Release, version_key
from nodeagent.model.log import note
from nodeagent.nvidia.container import podfiles
from nodeagent.nvidia.driver import baked, driverfiles, replacement
from nodeagent.nvidia.driver.contract import DriverSource, Staging
from nodeagent.nvidia.driver.packages import reinstall
from nodeagent.nvidia.driver.packages.recipes import Offers, Recipe, Versions, driver_packages, is_of_driver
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
from nodeagent.nvidia.driver.users import DriverUsers
from nodeagent.nvidia.fabric import FABRIC_MANAGER
from nodeagent.nvidia.host import Host, PendingInstall
from nodeagent.system import device_nodes, disk, files, kernel
from nodeagent.system.packages.contract import Manager, Package, Request, Transaction, upstream
from nodeagent.system.stored import records, state
from nodeagent.system.units import systemd

Installed = dict[str, Package]
_MODULE_PACKAGE = (
    r"nvidia-(dkms.*|kernel(-open)?-dkms|vgpu-guest-driver)|(linux-modules|kmod)-nvidia-.*|cuda(-open.*)?"
)


@dataclass(frozen=True, kw_only=True)
class DriverPackages(DriverSource):
    id: str = "driver-packages"
    summary: str = "driver packages"
    users: DriverUsers
    manager: Manager
    kernel: str
    recipes: tuple[Recipe, ...]  # The preferred one first.
    versions: Versions
    installs_driver: bool  # Otherwise the driver is adopted, or comes from a runfile.
    fabric_manager: bool
    wants: tuple[Want, ...]
    later: tuple[Want, ...]  # Other steps' packages, so that all that the cache lacks is told at once.
    secure_boot: bool
    may_replace: bool
    stopgap: bool = field(compare=False)
    cause = Cause.PACKAGE_INSTALL_FAILED
    watches = (events.TOOLKIT_PROGRAMS,)

    def _found(self) -> Driver:
        return driverfiles.find_driver(kernel=self.kernel)

    def _lacks_driver(self, installed: Installed) -> bool:
        found = self._found()
        whole = any(
            all(n in installed and installed[n].whole for n in r.names(self.kernel))
            # A power cut can end an upgrade between two packages that do not depend on each other.
            and not (
                records.is_upgrading()
                and any(upstream(installed[n].version) != found.library for n in r.userspace)
            )
            for r in self.recipes
        )
        works = (
            found.on_disk and found.on_disk.version == found.library and self.versions.accept(found.library)
        )
        return self.installs_driver and not (whole and works)

    def _lacks_fabric_manager(self, installed: Installed) -> bool:
        if not self.fabric_manager:
            return False
        name = next((r.fabric_manager for r in self.recipes if r.fabric_manager in installed), "")
        if name and installed[name].whole and upstream(installed[name].version) != self._found().library:
            return not systemd.unit(FABRIC_MANAGER).active
        return Want(name, ("nv-fabricmanager",)).is_missing(installed)

    def _lacks_wants(self, installed: Installed) -> list[str]:
        """An install that was cut off can leave a package out, and its dependencies have its programs."""
        absent = state.load().packages - installed.keys()
        return [want.package for want in self.wants if want.is_missing(installed) or want.package in absent]

    def missing(self) -> list[str]:
        installed = self.manager.installed()
        missing = []
        if self._lacks_driver(installed):
            missing.append("the driver")
        if self._lacks_fabric_manager(installed):
            missing.append("fabric manager")
        return missing + self._lacks_wants(installed)

    def _unheld(self) -> list[str]:
        """Everything at the driver's version moves together or not at all."""
        return self.manager.unheld(self._found().library) if self.installs_driver else []

    def _changed_under_module(self) -> bool:
        """Mending that would unload a driver that nobody asked to change. NVML reports it."""
        found = self._found()
        return bool(
            found.loaded
            and found.library not in (None, found.loaded.version)
            and self.versions.accept(found.loaded.version)
            and not records.is_upgrading()
        )

    def _has_lost_library(self) -> bool:
        """Whether a file was deleted from packages that are whole, which no ordinary install mends."""
        if records.is_upgrading() or not podfiles.lost_libraries():
            return False
        installed = self.manager.installed()
        return any(all(n in installed and installed[n].whole for n in r.userspace) for r in self.recipes)

    def _lost_programs(self) -> list[str]:
        wants_toolkit = any("nvidia-ctk" in want.provides for want in self.wants)
        return reinstall.lost_programs(self.manager) if wants_toolkit else []

    def check(self, host: Host) -> Verdict:
        if self._changed_under_module():
            return Fine("somebody has changed them under the loaded driver, so they are left alone")
        if self._has_lost_library():
            return Fine("a library of theirs has been deleted, which the kernel modules' step reports")
        if lost := self._lost_programs():
            return Drifted(f"missing: {', '.join(lost)}")
        if missing := self.missing():
            return Drifted(f"missing: {', '.join(missing)}")
        if self._unheld():
            return Drifted("the driver's packages are not held")
        if not (version := self._found().library):
            return Fine("what the driver needs is installed")
        installed = "installed and held" if self.manager.holds else "installed"
        return Fine(f"driver {version} is {installed if self.installs_driver else 'left as it is'}")

    def apply(self, host: Host) -> None:
        device_nodes.make_links()
        stopgap = self.stopgap and self.missing() == ["the driver"]
        with replacement.reporting(stopgap, self.manager.job), self.manager.session():
            if self._lost_programs():
                reinstall.restore_programs(self.manager)
            if self.missing():
                self._install()
            if unheld := self._unheld():
                self.manager.hold(unheld)

    def stage(self, staging: Staging) -> Release | None:
        return Release(self._download(staging.keep_old)) if self.installs_driver else None

    def _download(self, keep_old: bool) -> str:
        """Downloads the new driver, and the installed one for the way back. Returns the new one's version."""
        manager = self.manager
        with manager.session():
            if not self._lacks_driver(installed := manager.installed()):
                return self._found().library or ""
            if keep_old and baked.is_in_the_way():
                why = "the driver of AKS's image belongs to no package, so it cannot be kept to go back to"
                raise replacement.no_way_back(why, self.versions.wanted)
            _, request, transaction = self._transaction()
            old = {
                name: installed[name].version
                for name in transaction.changed | transaction.removed
                if name in installed
            }
            for version in (request.driver, self._found().library):
                (paths.KEPT / str(version)).mkdir(parents=True, exist_ok=True)
            note(f"downloading driver {request.driver}")
            manager.keep_new(request, transaction, paths.KEPT / str(request.driver))
            kept = " ".join(files.listing(paths.KEPT / str(self._found().library)) or [])
            old = {
                name: version
                for name, version in old.items()
                if not re.search(rf"(^| ){re.escape(name)}[_-][0-9]", kept)
            }
            if keep_old and (
                gone := [name for name, version in old.items() if version not in manager.offered(name)]
            ):
                why = f"no repository has the installed {', '.join(sorted(gone)[:8])}, to go back to"
                raise replacement.no_way_back(why, self.versions.wanted)
            if keep_old and old:
                manager.keep_installed(old, paths.KEPT / str(self._found().library))
            return str(request.driver)

    def pending_install(self) -> PendingInstall | None:
        if not self.missing():
            return None
        return PendingInstall(manager=self.manager, rehearse=self.rehearse, is_of_driver=True)

    def rehearse(self) -> Transaction:
        """Works out the install and changes nothing. Raises the failure that `apply` would meet."""
        with self.manager.rehearsal() as manager:
            _, (driver, request, transaction) = cache_first(
                manager, lambda each: replace(self, manager=each)._transaction()
            )
        # Only root can see who has the GPUs open.
        if driver and self._needs_unload(request, transaction) and os.geteuid() == 0:
            self.users.refuse_if_busy(upgrading=request.driver != self._found().library)
        return transaction

    def _needs_unload(self, request: Request, transaction: Transaction) -> bool:
        changes = transaction.removed or request.driver != self._found().library or baked.is_in_the_way()
        return kernel.has_loaded("nvidia") and bool(changes)

    def _transaction(self, may_mend: bool = False) -> tuple[bool, Request, Transaction]:
        """First, whether the driver itself is part of it."""
        manager, found, installed = self.manager, self._found(), self.manager.installed()
        driver = self._lacks_driver(installed)
        noted = state.load().driver
        interrupted = may_mend and driver and noted and self.versions.accept(noted) and manager.is_broken()
        # Halfway through a transaction, the library may be gone, or in no package's list yet.
        if driver and not (interrupted or records.is_upgrading() or baked.is_in_the_way()):
            replacement.refuse_foreign(found, manager)
        disk.require(disk.DRIVER if driver else disk.COMPANIONS)
        request = self._request(driver, installed, manager.update())
        if interrupted:
            self._mend(Request(driver=request.driver, mend=True))
            installed, found = manager.installed(), self._found()
        elif may_mend and not driver:
            clear_torn(manager)

        # With no module for this kernel, the agent's own driver may move to the version that has one.
        replacing = driver and (
            self.may_replace or (not found.usable and found.library == state.load().driver)
        )
        if replacing:
            # A held package is removed only when it is named. Another kernel's module of this kind stays.
            kind = next(iter(request.exact)).removesuffix(self.kernel)
            old = [n for n in installed if re.fullmatch(_MODULE_PACKAGE, n) and n not in request.exact]
            request = replace(request, remove=[n for n in old if not re.fullmatch(rf"{kind}[0-9]+\..*", n)])
        same = request.driver == found.library
        may_change = None if replacing or (driver and same) else () if driver else request.exact
        return driver, request, vetted(manager, request, may_change, may_remove=replacing)

    def _mend(self, request: Request) -> None:
        """A power cut in the agent's own transaction can leave parts of two drivers."""
        manager, loaded = self.manager, self._found().loaded
        if loaded and loaded.version != request.driver:
            self.users.unload()
        note("mending an interrupted install")
        upgrade, added, installed = records.upgrade(), state.load().packages, manager.installed()
        previous = upgrade.previous.driver if upgrade and upgrade.previous else None
        versions = {request.driver, previous, self._found().library}
        # The name alone does not tell, since a site's own package may begin with nvidia- too.
        of_driver = driver_packages(installed)
        strangers = {
            name
            for name, each in installed.items()
            if name not in added and not (name in of_driver and upstream(each.version) in versions)
        }
        if halves := [name for name, each in installed.items() if not (each.whole or name in strangers)]:
            manager.discard(halves, force=True)
        transaction = vetted(manager, request, may_change=None, may_remove=True)
        touched = transaction.added | transaction.changed | transaction.removed
        ours = all(is_of_driver(name) or name in of_driver | added for name in touched)
        # Where somebody else's packages are broken, the install reports that.
        if touched and ours and not transaction.removed & strangers:
            install(manager, request, transaction)

    def _install(self) -> None:
        manager, (driver, request, transaction) = cache_first(
            self.manager, lambda each: replace(self, manager=each)._transaction(may_mend=True)
        )
        if driver and self._needs_unload(request, transaction):
            self.users.refuse_if_busy()
            manager.carry_out(request, download_only=True)
            self.users.unload()
        if driver and baked.is_in_the_way():
            baked.remove(self.users)
        if driver:
            state.update(driver=request.driver)
        purpose = f" for driver {request.driver}" if request.driver else ""
        note(f"installing {', '.join([*request.exact, *request.newest])}{purpose}")
        install(manager, request, transaction)
        if driver and request.builds_for and not self._found().on_disk:
            build_module(manager, self.kernel)

    def _request(self, driver: bool, installed: Installed, index: Failure | None) -> Request:
        """From the first recipe that can be had whole. One that is partly installed is not given up."""
        found = self._found()
        versions = self.versions if driver else Versions(found.library or self.versions.wanted)
        fabric_manager = self.fabric_manager and (driver or self._lacks_fabric_manager(installed))
        recipes = sorted(
            self.recipes, key=lambda r: not any(name in installed for name in r.names(self.kernel))
        )
        tried: list[tuple[Recipe, Offers, list[str]]] = []
        for recipe in recipes:
            names = recipe.names(self.kernel) if driver else []
            if fabric_manager:
                names.append(recipe.fabric_manager)
            if driver:
                names += recipe.companions
            offers = recipe.offers(self.manager, names, self.kernel)
            newest, for_dkms = self._lacks_wants(installed), headers(self.manager, self.kernel)
            if driver and not recipe.precompiled and for_dkms.is_missing(installed):
                newest.append(for_dkms.package)
            absent = [name for name in newest if not self.manager.offered(name)]
            version = versions.best(offers, found.library) if offers else found.library
            if not absent and (version or not offers):
                newest += [name for name in recipe.unversioned if driver and self.manager.offered(name)]
                if driver and not recipe.precompiled:
                    newest += build_tools(self.manager, self.kernel)
                module = installed.get(names[0]) if driver else None
                return Request(
                    exact={name: offers[name][version or ""] for name in names},
                    newest=newest,
                    driver=version,
                    builds_for=self.kernel
                    if (driver and not recipe.precompiled) or "dkms" in newest
                    else None,
                    reinstall=bool(recipe.precompiled and module and module.whole and not found.on_disk),
                )
            tried.append((recipe, offers, absent))
        last_resort = min(reversed(tried), key=lambda each: each[0].precompiled)
        raise self._explain(versions, *last_resort, installed, index)

    def _outdated(self, versions: Versions, recipe: Recipe, offers: Offers) -> str | None:
        """Says so if this kernel's module needs an older driver than the archive has.

        Ubuntu keeps every kernel's modules, but only the newest libraries of each branch.
        """
        module = recipe.names(self.kernel)[0]
        userspace = {name: offers[name] for name in recipe.userspace}
        offered = versions.best(userspace, None) if userspace else None
        needed = versions.best({module: offers[module]}, None)
        if not (offered and needed) or version_key(needed) >= version_key(offered):
            return None
        if versions.best({module: offers[module], **userspace}, None):
            return None
        return (
            f"the signed module for the kernel {self.kernel} needs driver {needed}, and the repositories "
            f"have moved on to {offered}; update the kernel and reboot"
        )

    def _explain(
        self,
        versions: Versions,
        recipe: Recipe,
        offers: Offers,
        absent: list[str],
        installed: Installed,
        index: Failure | None,
    ) -> Failure:
        manager, module = self.manager, recipe.names(self.kernel)[0]
        if manager.offline:
            lacking = [
                f"{name} {versions.wanted}"
                for name, each in offers.items()
                if not any(map(versions.accept, each))
            ]
            later = [
                w.package for w in self.later if w.is_missing(installed) and not manager.offered(w.package)
            ]
            if lacking or absent:
                return unavailable(manager, index, self.cause, [*lacking, *absent, *later])
        if index and not any(offers.values()):
            return index
        if recipe.precompiled and module in offers and not any(map(versions.accept, offers[module])):
            why = f"no repository has {module} {versions.wanted} for the kernel {self.kernel}"
            if self.secure_boot and not manager.offered(module):
                return Failure(Cause.UNSIGNED_MODULE, f"Secure Boot is on, and {why}")
            return Failure(Cause.NO_KERNEL_PACKAGE, why)
        if recipe.precompiled and module in offers and (outdated := self._outdated(versions, recipe, offers)):
            return Failure(Cause.NO_KERNEL_PACKAGE, outdated)
        if not offers or versions.best(offers, None):
            cause = Cause.NO_KERNEL_PACKAGE if any(self.kernel in name for name in absent) else self.cause
            return unavailable(manager, index, cause, absent)
        details = [
            f"{name} has {', '.join(sorted(each, key=version_key, reverse=True)[:5]) or 'none'}"
            + (f" (installed: {installed[name].version})" if name in installed else "")
            # Those that lack the version come first.
            for name, each in sorted(offers.items(), key=lambda offer: any(map(versions.accept, offer[1])))
        ]
        return Failure(
            Cause.NO_MATCHING_VERSION, f"driver {versions.wanted} is needed, but {'; '.join(details)}"
        )
