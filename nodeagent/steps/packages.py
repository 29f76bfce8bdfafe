"""The driver, its companions and the allocator, from apt."""

import os
import re
from dataclasses import dataclass, field

from nodeagent.engine.step import Drifted, Fine, Verdict
from nodeagent.errors import Cause, Failure
from nodeagent.facts import satisfies, version_key
from nodeagent.host import apt, aptsources, devices, dpkg, driverfiles, kernel, programs, state, systemd
from nodeagent.host.apt import Apt, Patience, Transaction
from nodeagent.host.aptsources import Repository
from nodeagent.log import note
from nodeagent.steps import Host, HostStep, replacement
from nodeagent.steps.fabric import FABRIC_MANAGER
from nodeagent.steps.plugins import Plugin

Installed = dict[str, dpkg.Package]
_MODULE_PACKAGE = r"nvidia-(dkms.*|kernel(-open)?-dkms)"


def common_version(offered: dict[str, list[str]], wanted: str, prefer: str | None) -> dict[str, str] | None:
    """Each package's version for one driver version that all of them have: `prefer`, or else the newest."""
    by_driver = [{dpkg.upstream(version): version for version in reversed(each)} for each in offered.values()]
    shared = [
        v
        for v in by_driver[0]
        if v[:1].isdigit() and satisfies(v, wanted) and all(v in each for each in by_driver)
    ]
    if not shared:
        return None
    best = prefer if prefer and prefer in shared else max(shared, key=version_key)
    return {name: each[best] for name, each in zip(offered, by_driver, strict=True)}


def _lacks(package: str, program: str, installed: Installed) -> bool:
    """A program that came from elsewhere will do, but not one from a package that is half installed."""
    return not programs.find(program) or (package in installed and not installed[package].whole)


def _of_driver(name: str) -> bool:
    return name.startswith(("libnvsdm", "libxnvctrl", "cuda-drivers")) or (
        "nvidia" in name and not any(word in name for word in ("container", "plugin", "dra-driver"))
    )


@dataclass(frozen=True, kw_only=True)
class DriverPackages(HostStep):
    repository: Repository
    patience: Patience
    version: str
    driver: tuple[str, ...]  # The kernel module's package first. Empty where the driver is adopted.
    fabric_manager: str | None
    toolkit: str | None
    may_replace: bool
    # Whether the driver that is to be replaced works, and can serve until it is.
    stopgap: bool = field(compare=False)
    cause = Cause.PACKAGE_INSTALL_FAILED

    def _missing_driver(self, installed: Installed) -> bool:
        if not self.driver:
            return False
        packages = [installed.get(name) for name in self.driver]
        found = driverfiles.find_driver()
        fits = all(p and p.whole and satisfies(dpkg.upstream(p.version), self.version) for p in packages)
        return not (fits and found.on_disk and found.library)

    def _missing_fabric_manager(self, installed: Installed) -> bool:
        if not self.fabric_manager:
            return False
        package = installed.get(self.fabric_manager)
        if package and package.whole and dpkg.upstream(package.version) != driverfiles.find_driver().library:
            return not systemd.unit(FABRIC_MANAGER).active
        return _lacks(self.fabric_manager, "nv-fabricmanager", installed)

    def _missing_toolkit(self, installed: Installed) -> bool:
        return any(
            self.toolkit and _lacks(self.toolkit, name, installed)
            for name in ("nvidia-ctk", "nvidia-container-runtime")
        )

    def _missing(self, installed: Installed) -> dict[str, bool]:
        return {
            "the driver": self._missing_driver(installed),
            "fabric manager": self._missing_fabric_manager(installed),
            "the container toolkit": self._missing_toolkit(installed),
        }

    def _unheld(self, installed: Installed) -> list[str]:
        """Everything at the driver's version moves together or not at all."""
        version = driverfiles.find_driver().library if self.driver else None
        return sorted(n for n, p in installed.items() if dpkg.upstream(p.version) == version and not p.held)

    def is_needed(self) -> bool:
        return any(self._missing(dpkg.installed()).values())

    def check(self, host: Host) -> Verdict:
        installed = dpkg.installed()
        if missing := [what for what, absent in self._missing(installed).items() if absent]:
            return Drifted(f"missing: {', '.join(missing)}")
        if self._unheld(installed):
            return Drifted("the driver's packages are not held")
        version = driverfiles.find_driver().library
        return Fine(f"driver {version} is {'installed and held' if self.driver else 'adopted untouched'}")

    def apply(self, host: Host) -> None:
        devices.make_links()
        before = driverfiles.find_driver()
        try:
            with apt.session(self.repository, self.patience) as session:
                if any((missing := self._missing(dpkg.installed())).values()):
                    self._install(session, *missing.values())
                if unheld := self._unheld(dpkg.installed()):
                    session.hold(unheld)
        except Failure as failure:
            if not (self.stopgap and before.usable):
                raise
            old = before.usable.version
            if driverfiles.find_driver() != before or systemd.unit(apt.JOB).running:
                why = f"{failure.message}; to go back, set driver.version to {old}"
                raise Failure(failure.cause, why, transient=failure.transient) from None
            why = f"{failure.message}; driver {old} stays in use"
            raise Failure(failure.cause, why, transient=failure.transient, severity="degraded") from None

    def _install(self, session: Apt, driver: bool, fabric_manager: bool, toolkit: bool) -> None:
        found = driverfiles.find_driver()
        if driver:
            replacement.refuse_foreign(found)
        session.update()
        matched = list(self.driver) if driver else []
        if self.fabric_manager and (driver or fabric_manager):
            matched.append(self.fabric_manager)
        wanted = self.version if driver else found.library or self.version
        versions = self._resolve(session, matched, wanted, found.library) if matched else {}
        version = dpkg.upstream(versions[matched[0]]) if matched else wanted
        # The exact version comes first, because Ubuntu's archive has builds with the same names and numbers.
        exact = [versions[self.driver[0]]] if driver else []
        aptsources.pin(self.repository, *exact, f"{version}-*")

        arguments = [f"{name}={versions[name]}" for name in matched]
        arguments += ["--allow-change-held-packages", "--allow-downgrades"]
        if driver:
            arguments += self._headers(session)
            if self.may_replace:
                # apt removes a held package only when it is told to by name.
                others = [name for name in dpkg.installed() if re.fullmatch(_MODULE_PACKAGE, name)]
                arguments += ["--ignore-hold", *(f"{name}-" for name in others if name != self.driver[0])]
            if not found.on_disk and (module := dpkg.installed().get(self.driver[0])) and module.whole:
                arguments.append("--reinstall")  # After a kernel update, this is what builds the module.
        if self.toolkit and toolkit:
            if not session.offered([self.toolkit], anywhere=True)[self.toolkit]:
                raise session.missing(self.cause, f"{self.repository.url} has no {self.toolkit}")
            arguments.append(self.toolkit)

        transaction = session.simulate(arguments)
        self._refuse_side_effects(transaction, driver, version == found.library, set(matched))
        if driver and kernel.has_loaded("nvidia") and (transaction.removed or version != found.library):
            replacement.refuse_if_busy()
            session.download(arguments)
            replacement.unload()
        if driver:
            state.update(driver=version)
        names = [word.partition("=")[0] for word in arguments if "-" not in (word[0], word[-1])]
        note(f"installing for driver {version}: {', '.join(names)}")
        session.install(arguments)

    def _resolve(self, session: Apt, names: list[str], wanted: str, prefer: str | None) -> dict[str, str]:
        offered = session.offered(names)
        if versions := common_version(offered, wanted, prefer):
            return versions
        installed = dpkg.installed()
        details = []
        for name, each in offered.items():
            newest = ", ".join(list(dict.fromkeys(map(dpkg.upstream, each)))[:5]) or "none"
            details.append(
                f"{name} has {newest}"
                + (f" (installed: {installed[name].version})" if name in installed else "")
            )
        why = f"driver {wanted} is needed, but {'; '.join(details)}"
        cause = Cause.NO_MATCHING_VERSION
        raise Failure(cause, why) if any(offered.values()) else session.missing(cause, why)

    def _headers(self, session: Apt) -> list[str]:
        release = os.uname().release
        name = f"linux-headers-{release}"
        if os.path.exists(f"/lib/modules/{release}/build"):
            return []
        if not session.offered([name], anywhere=True)[name]:
            raise session.missing(
                Cause.NO_KERNEL_PACKAGE, f"no repository has {name}, which DKMS builds against"
            )
        return [name]

    def _refuse_side_effects(
        self, transaction: Transaction, driver: bool, same: bool, asked: set[str]
    ) -> None:
        replacing = driver and self.may_replace
        harms = {f"remove {name}" for name in transaction.removed if not (replacing and _of_driver(name))}
        harms |= {
            f"install the kernel {name}" for name in transaction.added if name.startswith("linux-image")
        }
        if not (replacing or (driver and same)):
            allowed = set() if driver else asked | {name for name in transaction.changed if "nscq" in name}
            harms |= {f"change {name}" for name in transaction.changed - allowed if _of_driver(name)}
        held = {name for name, package in dpkg.installed().items() if package.held and not _of_driver(name)}
        harms |= {f"change {name}, which is held" for name in transaction.changed & held}
        if harms:
            hint = "; to replace the installed driver, set driver.version" * (driver and not replacing)
            raise Failure(self.cause, f"refused, because apt would also {', '.join(sorted(harms)[:8])}{hint}")


@dataclass(frozen=True, kw_only=True)
class AllocatorPackage(HostStep):
    plugin: Plugin
    repository: Repository | None  # None where the OS has no such package.
    patience: Patience
    cause = Cause.PACKAGE_INSTALL_FAILED

    def is_needed(self) -> bool:
        return _lacks(self.plugin.package, self.plugin.program, dpkg.installed())

    def check(self, host: Host) -> Verdict:
        name = self.plugin.package
        if not self.is_needed():
            return Fine(f"{name} is installed")
        if not self.repository:
            raise Failure(
                Cause.NO_DRIVER_FOR_OS, f"{self.plugin.program} is not installed, and this OS has no {name}"
            )
        return Drifted(f"installing {name}")

    def apply(self, host: Host) -> None:
        assert self.repository
        name = self.plugin.package
        with apt.session(self.repository, self.patience) as session:
            session.update()
            if not (versions := session.offered([name])[name]):
                raise session.missing(self.cause, f"{self.repository.url} has no {name}")
            arguments = ["--no-remove", f"{name}={versions[0]}"]
            if touched := sorted(filter(_of_driver, session.simulate(arguments).changed)):
                raise Failure(self.cause, f"refused, because apt would also change {', '.join(touched)}")
            session.install(arguments)
