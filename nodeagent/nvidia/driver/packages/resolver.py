"""Chooses the driver's packages and their versions from what the repositories offer."""

from dataclasses import dataclass

from nodeagent.model.errors import Cause, Failure
from nodeagent.model.facts import Driver, version_key
from nodeagent.nvidia.driver.packages.recipes import Offers, Recipe, Versions
from nodeagent.nvidia.driver.packages.transactions import Want, build_tools, headers, unavailable
from nodeagent.system.packages.contract import Manager, Package, Request

_MOST_VERSIONS_NAMED = 5


@dataclass(frozen=True, kw_only=True)
class _Attempt:
    """What the repositories have of one recipe."""

    recipe: Recipe
    offers: Offers  # Of the packages that must have the driver's version.
    absent: list[str]  # The packages, wanted at any version, that no repository has.


@dataclass(frozen=True, kw_only=True)
class Resolver:
    """Turns what the host lacks into a request to the package manager, or says why there can be none."""

    manager: Manager
    kernel: str
    recipes: tuple[Recipe, ...]  # The preferred one first.
    versions: Versions
    found: Driver
    installed: dict[str, Package]
    needs_driver: bool
    needs_fabric_manager: bool
    missing_wants: list[str]  # The packages to add at any version.
    later: tuple[Want, ...]  # Other steps' packages, which are only named in a failure.
    secure_boot: bool
    index_failure: Failure | None  # Why the package index could not be updated.

    def request(self) -> Request:
        """The request for the first recipe that the repositories have in full. Raises if there is none."""
        attempts = []
        for recipe in self._recipes_in_order():
            names = self._versioned_names(recipe)
            offers = recipe.offers(self.manager, names, self.kernel)
            newest = self._unversioned_names(recipe)
            absent = [name for name in newest if not self.manager.offered(name)]
            version = self.versions.best(offers, self.found.library) if offers else self.found.library
            versions_agree = bool(version) or not offers
            if versions_agree and not absent:
                exact = {name: offers[name][version or ""] for name in names}
                return self._request_for(recipe, version, exact, newest)
            attempts.append(_Attempt(recipe=recipe, offers=offers, absent=absent))
        # The failure is told of the last resort, which is DKMS wherever that was tried.
        with_dkms = [attempt for attempt in attempts if not attempt.recipe.precompiled]
        raise self._explain(with_dkms[-1] if with_dkms else attempts[-1])

    def _recipes_in_order(self) -> list[Recipe]:
        """A recipe that is partly installed comes first, so that it is not given up."""
        begun, others = [], []
        for recipe in self.recipes:
            if any(name in self.installed for name in recipe.names(self.kernel)):
                begun.append(recipe)
            else:
                others.append(recipe)
        return begun + others

    def _builds_driver(self, recipe: Recipe) -> bool:
        return self.needs_driver and not recipe.precompiled

    def _versioned_names(self, recipe: Recipe) -> list[str]:
        """The packages that must have the driver's version, with the kernel module first."""
        names = []
        if self.needs_driver:
            names += recipe.names(self.kernel)
        if self.needs_fabric_manager:
            names.append(recipe.fabric_manager)
        if self.needs_driver:
            names += recipe.companions
        return names

    def _unversioned_names(self, recipe: Recipe) -> list[str]:
        """The packages that must be on offer, at any version."""
        names = list(self.missing_wants)
        kernel_headers = headers(self.manager, self.kernel)
        if self._builds_driver(recipe) and kernel_headers.is_missing(self.installed):
            names.append(kernel_headers.package)
        return names

    def _request_for(
        self, recipe: Recipe, version: str | None, exact: dict[str, str], required: list[str]
    ) -> Request:
        newest = list(required)
        if self.needs_driver:
            newest += [name for name in recipe.unversioned if self.manager.offered(name)]
        if self._builds_driver(recipe):
            newest += build_tools(self.manager, self.kernel)
        uses_dkms = self._builds_driver(recipe) or "dkms" in newest
        return Request(
            exact=exact,
            newest=newest,
            driver=version,
            builds_for=self.kernel if uses_dkms else None,
            reinstall=self._has_lost_module(recipe),
        )

    def _has_lost_module(self, recipe: Recipe) -> bool:
        """Whether the precompiled module's package is fully installed, and yet no module is on disk."""
        if not (self.needs_driver and recipe.precompiled):
            return False
        package = self.installed.get(recipe.module_for(self.kernel))
        return package is not None and package.whole and not self.found.on_disk

    def _explain(self, attempt: _Attempt) -> Failure:
        """The failure that says why a recipe cannot be installed."""
        offers, absent = attempt.offers, attempt.absent
        if self.manager.offline and (uncached := self._uncached(attempt)):
            return unavailable(self.manager, self.index_failure, Cause.PACKAGE_INSTALL_FAILED, uncached)
        if self.index_failure and not any(offers.values()):
            return self.index_failure
        if failure := self._precompiled_module_failure(attempt):
            return failure
        versions_agree = not offers or self.versions.best(offers, None)
        if not versions_agree:
            return self._no_matching_version(offers)
        lacks_kernel_package = any(self.kernel in name for name in absent)
        cause = Cause.NO_KERNEL_PACKAGE if lacks_kernel_package else Cause.PACKAGE_INSTALL_FAILED
        return unavailable(self.manager, self.index_failure, cause, absent)

    def _uncached(self, attempt: _Attempt) -> list[str]:
        """What an offline host lacks for this recipe and for later steps. Empty if the recipe lacks none."""
        lacking = [
            f"{name} {self.versions.wanted}"
            for name, offered in attempt.offers.items()
            if not self.versions.accept_any(offered)
        ]
        lacking += attempt.absent
        for_later_steps = [
            want.package
            for want in self.later
            if want.is_missing(self.installed) and not self.manager.offered(want.package)
        ]
        return lacking + for_later_steps if lacking else []

    def _precompiled_module_failure(self, attempt: _Attempt) -> Failure | None:
        module = attempt.recipe.module_for(self.kernel)
        if not attempt.recipe.precompiled or module not in attempt.offers:
            return None
        if self.versions.accept_any(attempt.offers[module]):
            return self._outdated_kernel(attempt)
        why = f"no repository has {module} {self.versions.wanted} for the kernel {self.kernel}"
        if self.secure_boot and not self.manager.offered(module):
            return Failure(Cause.UNSIGNED_MODULE, f"Secure Boot is on, and {why}")
        return Failure(Cause.NO_KERNEL_PACKAGE, why)

    def _outdated_kernel(self, attempt: _Attempt) -> Failure | None:
        """The failure of a kernel whose module needs an older driver than the archive has.

        Ubuntu keeps every kernel's modules, but only the newest libraries of each branch.
        """
        module_name = attempt.recipe.module_for(self.kernel)
        module = {module_name: attempt.offers[module_name]}
        userspace = {name: attempt.offers[name] for name in attempt.recipe.userspace}
        offered = self.versions.best(userspace, None) if userspace else None
        needed = self.versions.best(module, None)
        if not offered or not needed or version_key(needed) >= version_key(offered):
            return None
        if self.versions.best(module | userspace, None):
            return None
        why = (
            f"the signed module for the kernel {self.kernel} needs driver {needed}, and the repositories "
            f"have moved on to {offered}; update the kernel and reboot"
        )
        return Failure(Cause.NO_KERNEL_PACKAGE, why)

    def _no_matching_version(self, offers: Offers) -> Failure:
        details = []
        # The packages that lack the version come first.
        for name in sorted(offers, key=lambda name: self.versions.accept_any(offers[name])):
            newest = sorted(offers[name], key=version_key, reverse=True)[:_MOST_VERSIONS_NAMED]
            detail = f"{name} has {', '.join(newest) or 'none'}"
            if name in self.installed:
                detail += f" (installed: {self.installed[name].version})"
            details.append(detail)
        why = f"driver {self.versions.wanted} is needed, but {'; '.join(details)}"
        return Failure(Cause.NO_MATCHING_VERSION, why)
