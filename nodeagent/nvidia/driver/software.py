"""The steps that put software on the machine. They are all that `bake` runs."""

import re
from dataclasses import replace
from typing import Any

from nodeagent.allocators.plugin_sources import PluginImage
from nodeagent.azure.aks_cache import AksImageUnpacked
from nodeagent.azure.aks_driver import AksDriverInstalled
from nodeagent.config import rules as config_rules
from nodeagent.config.schema import Config
from nodeagent.features.dcgm.packages import DcgmPackages, ExporterPackage, SwitchLibrary
from nodeagent.features.dcgm.services import DCGM, EXPORTER, Monitors
from nodeagent.features.gpudirect.drivers import GDRCOPY, GDS
from nodeagent.features.imex.host_daemon import IMEX
from nodeagent.kube.plugins import DEVICE_PLUGIN, Plugin
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.facts import Facts, branch_of
from nodeagent.nvidia.driver import sources, systems
from nodeagent.nvidia.driver.baked import BakedDriverGone, BakedDriverLinked
from nodeagent.nvidia.driver.choice import DriverChoice
from nodeagent.nvidia.driver.packages.companions import Installed
from nodeagent.nvidia.driver.packages.install import DriverPackages
from nodeagent.nvidia.driver.packages.managers import manager_for
from nodeagent.nvidia.driver.packages.next_kernel import NextKernelReady
from nodeagent.nvidia.driver.packages.recipes import Recipe, Versions
from nodeagent.nvidia.driver.packages.transactions import Want, headers
from nodeagent.nvidia.driver.preinstalled import ProgramsPresent
from nodeagent.nvidia.driver.replacement import OldModuleOut
from nodeagent.nvidia.driver.runfile import RunfileInstalled
from nodeagent.nvidia.driver.sysext_images import Source
from nodeagent.nvidia.driver.sysexts import SysextsMerged
from nodeagent.nvidia.driver.systems import Publisher
from nodeagent.nvidia.hardware import Hardware
from nodeagent.nvidia.host import HostStep
from nodeagent.system.packages.contract import Manager
from nodeagent.system.packages.dnf import Dnf
from nodeagent.system.web import oci

_HOST_ENGINE_PORT = 5555


class Software:
    def __init__(
        self,
        config: Config,
        facts: Facts,
        hardware: Hardware,
        driver: DriverChoice,
        fabric: bool,
        plugin: Plugin | None,
    ) -> None:
        self._config, self._facts, self._kinds = config, facts, hardware.kinds
        self._driver, self._fabric, self._plugin = driver, fabric, plugin
        self._system = systems.system(facts)
        self._has_packages = bool(self._system.family) and driver.source != "sysext"
        self._swapping = bool(facts.upgrade and facts.upgrade.is_under_way)
        self._kernel = facts.kernel or "{kernel}"
        self._access = oci.Access(config.sources.registries, config.imds.endpoint)
        self._retry = config.timeouts.download_seconds

    def driver_steps(self, after: str) -> tuple[HostStep, ...]:
        driver, steps = self._driver, list[HostStep]()

        def last() -> tuple[str]:
            return (steps[-1].id if steps else after,)

        if driver.flavor == "grid" and driver.found and self._config.driver.source != "preinstalled":
            steps.append(BakedDriverGone(id="baked-driver", summary="no baked CUDA driver", after=last()))
        if driver.found and self._facts.baked:
            steps.append(BakedDriverLinked(id="baked-libraries", summary="AKS's baked driver", after=last()))
        if self._config.aks.enabled and self._system.family == "ubuntu":
            if self._may_use_aks_installer():
                steps.append(self._aks_driver(last()))
            steps.append(self._aks_image(last()))
        if driver.source == "sysext" or (
            driver.found and sources.sysext_repository(self._config, self._facts)
        ):
            steps.append(self._sysexts(last()))
        elif self._system.family and (driver.found or driver.source != "preinstalled"):
            steps.append(self._packages(last()))
        else:
            steps.append(self._adoption(last()))
        if driver.source == "runfile":
            steps.append(self._runfile(last()))
        if self._swapping:
            steps.append(OldModuleOut(id="old-module", summary="no old module", after=last()))
        return tuple(steps)

    def allocator_steps(self, after: str) -> tuple[HostStep, ...]:
        if not (plugin := self._plugin):
            return ()
        if not (self._system.allocator_packages and self._has_packages):
            return (self.image_step("allocator-package", plugin, after),)
        return (
            Installed(
                id="allocator-package",
                summary=f"{plugin.title} package",
                after=(after,),
                milestone="ready",
                retry_seconds=self._retry,
                manager=self._manager("microsoft"),
                wants=(Want(plugin.package, (plugin.program,)),),
                origin="own",
                units=(plugin.unit,),
            ),
        )

    def image_step(self, id: str, plugin: Plugin, after: str) -> HostStep:
        key = "device_plugin" if plugin is DEVICE_PLUGIN else "dra_driver"
        named = getattr(self._config.sources.images, key)
        return PluginImage(
            id=id,
            summary=f"{plugin.title} image",
            after=(after,),
            milestone="ready",
            retry_seconds=self._retry,
            plugin=plugin,
            image=named or getattr(systems.DATA.images, key),
            named=bool(named),
            offline=self._config.sources.offline,
            access=self._access,
        )

    def _companion(
        self,
        id: str,
        summary: str,
        after: str,
        wants: list[Want],
        source: Publisher = "nvidia",
        **fields: Any,
    ) -> Installed:
        manager = self._manager(source) if self._has_packages else None
        return Installed(
            id=id,
            summary=summary,
            after=(after,),
            retry_seconds=self._retry,
            manager=manager,
            wants=tuple(wants),
            **fields,
        )

    def imex_step(self, after: str) -> HostStep:
        # On Ubuntu the name follows the archive that the driver came from.
        recipes = self._recipes() if self._has_packages else ()
        wants = [Want(recipes[-1].imex if recipes else "nvidia-imex", ("nvidia-imex",))]
        others = tuple(recipe.imex for recipe in recipes[:-1])
        return self._companion("imex-package", "IMEX package", after, wants, locked=others, units=(IMEX,))

    def extra_steps(self, after: str) -> tuple[HostStep, ...]:
        """Each extra driver that is enabled and is no part of the driver proper."""
        config, kernel, family = self._config, self._kernel, self._system.family or ""
        wants = [
            Want(names.get(family, extra.module), (f"{kernel}/{extra.module}.ko",))
            for extra, names, feature in (
                (GDRCOPY, systems.DATA.extras.gdrcopy, config.gdrcopy),
                (GDS, systems.DATA.extras.gds, config.gds),
            )
            if feature.enabled
        ]
        builds = kernel if wants and family != "azurelinux" else None
        if config.driver.rdma.enabled and family == "ubuntu":
            wants.append(Want(f"linux-modules-extra-{kernel}", (f"{kernel}/ib_core.ko",)))
        if not wants:
            return ()
        return (
            self._companion("extra-packages", "extra drivers' packages", after, wants, builds_for=builds),
        )

    def dcgm_steps(self, after: tuple[str, ...]) -> tuple[HostStep, ...]:
        if not self._config.dcgm.enabled:
            return ()
        dcgm_packages, exporter_package = self._dcgm_packages()
        libraries = self._switch_libraries(after)
        dcgm = Monitors(
            id="dcgm",
            summary="DCGM",
            after=(*after, *(step.id for step in libraries)),
            milestone="none",
            retry_seconds=self._retry,
            service=DCGM,
            packages=dcgm_packages,
            port=_HOST_ENGINE_PORT,
        )
        exporter = Monitors(
            id="dcgm-exporter",
            summary="DCGM exporter",
            after=(dcgm.id,),
            milestone="none",
            retry_seconds=self._retry,
            service=EXPORTER,
            packages=exporter_package,
            port=self._config.dcgm.port,
        )
        return (*libraries, dcgm, exporter)

    def _dcgm_packages(self) -> tuple[Installed, Installed]:
        """DCGM's and the exporter's."""
        names, publisher = systems.DATA.extras, self._system.publisher_of_plugins
        wants = [Want(name, (DCGM.program,)) for name in names.dcgm]
        dcgm = self._companion("dcgm-package", "DCGM", "", wants, units=(DCGM.unit,))
        if self._system.family == "azurelinux" and isinstance(dcgm.manager, Dnf):
            # There the agent's "nvidia" repository is Microsoft's, which has the driver and no DCGM.
            dcgm = replace(dcgm, manager=replace(dcgm.manager, from_cuda_repository=names.dcgm))
        wants = [Want(names.exporter[publisher], (EXPORTER.program,))]
        exporter = self._companion(
            "dcgm-exporter-package", "DCGM exporter", "", wants, publisher, units=(EXPORTER.unit,)
        )
        return DcgmPackages.of(dcgm, dcgm, exporter), ExporterPackage.of(exporter, dcgm, exporter)

    def _switch_libraries(self, after: tuple[str, ...]) -> list[HostStep]:
        """AKS caches neither of them, so a node that lives from a cache goes without."""
        if not (self._fabric and self._has_packages) or self._config.aks.enabled:
            return []
        manager, names = self._manager("nvidia"), systems.DATA.extras
        if not manager.uses_repository:
            return []
        libraries = {"nscq": names.nscq}
        if self._facts.arch == "x86_64" and any(gpu.fabric_manager for gpu in self._kinds):
            libraries["nvsdm"] = names.nvsdm
        branch = branch_of(self._driver.version or "")
        return [
            SwitchLibrary(
                id=f"extra-packages-{short_name}",
                summary=f"{short_name.upper()} library",
                after=after,
                milestone="none",
                retry_seconds=self._retry,
                manager=manager,
                wants=(Want(name, ()),),
                locked=(f"{name}-{branch}",),  # Its name before branch 580, and in Ubuntu's own archive.
            )
            for short_name, name in libraries.items()
        ]

    def next_kernel_steps(self, after: str) -> tuple[HostStep, ...]:
        """An immutable OS brings its next kernel's extensions with it."""
        if not self._has_packages:
            return ()
        return (
            NextKernelReady(
                id="next-kernel",
                summary="next kernel",
                after=(after,),
                milestone="none",
                manager=self._manager("nvidia") if self._driver.source != "preinstalled" else None,
                recipes=self._recipes() if self._driver.source == "packages" else (),
            ),
        )

    def _manager(self, name: Publisher) -> Manager:
        return manager_for(self._config, self._facts, name)

    def _versions(self, lenient: bool) -> Versions:
        suitable = range(max(g.min_branch for g in self._kinds), min(g.max_branch for g in self._kinds) + 1)
        return Versions(
            self._driver.version or "0", suitable if lenient and not self._config.driver.version else range(0)
        )

    def _recipes(self) -> tuple[Recipe, ...]:
        driver, build = self._driver, self._config.driver.build
        branch = branch_of(driver.version or "")
        rules = systems.packages(self._config, self._facts, branch)
        if driver.source == "packages":
            if build != "auto" or (self._facts.secure_boot and not driver.found):
                rules = [rule for rule in rules if rule.precompiled == (build != "dkms")]
            if not rules:
                raise Failure(
                    Cause.NO_DRIVER_FOR_OS,
                    f"driver.build is {build}, which {self._system.title} does not have",
                )

        def fill(name: str) -> str:
            suffix = "-open" if driver.module == "open" else ""
            return name.replace("{branch}", str(branch)).replace("{open}", suffix)

        return tuple(
            Recipe(
                module=fill(
                    (driver.flavor == "grid" and rule.grid) or getattr(rule, driver.module or "open")
                ),
                userspace=tuple(map(fill, rule.userspace)),
                unversioned=rule.unversioned,
                fabric_manager=fill(rule.fabric_manager),
                imex=fill(rule.imex),
                precompiled=rule.precompiled,
                origin="others" if rule.precompiled and self._system.manager == "apt" else "own",
            )
            for rule in rules
        )

    def _packages(self, after: tuple[str]) -> HostStep:
        config, driver, kernel, manager = self._config, self._driver, self._kernel, self._manager("nvidia")
        wants: list[Want] = []
        if config.toolkit.enabled:
            wants.append(Want(systems.DATA.toolkit, ("nvidia-ctk", "nvidia-container-runtime")))
        if driver.source == "runfile":
            wants += [Want("dkms", ("dkms",)), headers(manager, kernel)]
        if self._fabric and any(gpu.fabric_manager for gpu in self._kinds):
            wants += [Want("nvlsm", ("/opt/nvidia/nvlsm/sbin/nvlsm",)), Want("infiniband-diags", ("ibstat",))]
            if self._system.family == "ubuntu":
                wants.append(Want(f"linux-modules-extra-{kernel}", (f"{kernel}/ib_umad.ko",)))
        recipes = self._recipes()
        # Azure Linux builds one package for each kernel, on whichever branch it then has.
        per_kernel = all(r.precompiled and "{" not in r.module for r in recipes)
        return DriverPackages(
            id="driver-packages",
            summary="adopted driver" if driver.source == "preinstalled" else "driver packages",
            after=after,
            retry_seconds=self._retry,
            manager=manager.cache_only() if self._swapping else manager,  # All of it has been staged.
            kernel=kernel,
            recipes=recipes,
            versions=self._versions(lenient=per_kernel),
            installs_driver=driver.source == "packages",
            fabric_manager=self._fabric,
            imex=config.imex.enabled or config.dra_driver.compute_domains.enabled,
            wants=tuple(wants),
            later=self._later(),
            secure_boot=bool(self._facts.secure_boot),
            may_replace=driver.may_replace,
            stopgap=driver.stopgap,
        )

    def _may_use_aks_installer(self) -> bool:
        """It builds an unsigned CUDA module that no package owns, which some settings rule out."""
        settings = self._config.driver
        allowed = settings.source == "auto" and settings.build != "precompiled"
        return (
            allowed and self._driver.flavor != "grid" and not (self._facts.secure_boot or self._facts.upgrade)
        )

    def _aks_driver(self, after: tuple[str]) -> HostStep:
        assert self._driver.version
        assert self._driver.module
        return AksDriverInstalled(
            id="aks-gpu-driver",
            summary="driver of AKS's image",
            after=after,
            manager=self._manager("nvidia"),
            wanted=self._driver.version,
            module=self._driver.module,
            needed=not self._driver.found,
        )

    def _aks_image(self, after: tuple[str]) -> HostStep:
        adopted = self._driver.source == "preinstalled" and self._driver.found
        return AksImageUnpacked(
            id="aks-gpu-image",
            summary="AKS's aks-gpu image",
            after=after,
            manager=self._manager("nvidia"),
            toolkit=self._config.toolkit.enabled,
            fabric_manager_for=self._driver.version if self._fabric and adopted else None,
        )

    def _later(self) -> tuple[Want, ...]:
        """What the steps after the packages could get from nowhere but this machine, when it is offline."""
        wants, plugin = [], self._plugin
        if self._driver.source == "runfile" and not (runfile := self._runfile(("",))).reachable:
            wants.append(Want(str(runfile.file), (str(runfile.file),)))
        for step in self.allocator_steps(""):
            named = (
                step.named if isinstance(step, PluginImage) else self._manager("microsoft").uses_repository
            )
            if plugin and not named:
                wants.append(Want(plugin.package, (plugin.program,)))
        return tuple(wants)

    def _runfile(self, after: tuple[str]) -> RunfileInstalled:
        driver, offered = self._driver, self._config.sources
        assert driver.module
        assert driver.version
        runfile = sources.runfile(self._config, driver.version)
        if not runfile:
            raise Failure(Cause.NO_DRIVER_FOR_OS, f"sources.runfiles has no GRID {driver.version}")
        return RunfileInstalled(
            id="driver-runfile",
            summary="GRID runfile",
            after=after,
            retry_seconds=self._retry,
            runfile=runfile,
            wanted=driver.version,
            module=driver.module,
            reachable=runfile in offered.runfiles or not offered.offline,
            manager=self._manager("nvidia"),
            stopgap=driver.stopgap,
        )

    def _sysexts(self, after: tuple[str]) -> HostStep:
        config, driver = self._config, self._driver
        names = config_rules.first_set([config.sources.sysext, systems.DATA.sysext])
        # It becomes a tag and a file name.
        version = re.sub(r"[^\w.-]", "_", self._facts.system.release or "")
        repository = sources.sysext_repository(config, self._facts) or ""
        repository = repository.replace("{majorMinor}", version.rpartition(".")[0])
        reachable = config.sources.sysext.repository or not config.sources.offline
        drivers = sources.driver_sysexts(config)
        companions = []
        if config.toolkit.enabled:
            companions.append((str(names.toolkit), "nvidia-ctk"))
        if self._fabric:
            companions.append((str(names.fabric_manager), "nv-fabricmanager"))
        return SysextsMerged(
            id="driver-sysexts",
            summary="driver sysexts",
            after=after,
            retry_seconds=self._retry,
            source=Source(
                repository=repository if reachable else None,
                version=version,
                arch=self._facts.arch,
                access=self._access,
                tag=self._facts.upgrade.now.tag if self._facts.upgrade else None,
            ),
            tagged=(*drivers.values(), str(names.fabric_manager)),
            driver=drivers.pop(driver.flavor) if driver.source == "sysext" else None,
            other_drivers=tuple(drivers.values()),
            companions=tuple(companions),
            versions=self._versions(lenient=True),
            patience=config.timeouts.install_seconds,
            stopgap=driver.stopgap,
        )

    def _adoption(self, after: tuple[str]) -> HostStep:
        assert self._driver.version
        assert self._driver.module
        needed = []
        if self._fabric:
            needed.append("nv-fabricmanager")
        if self._config.toolkit.enabled:
            needed.append("nvidia-ctk")
        return ProgramsPresent(
            id="driver-packages",
            summary="preinstalled driver",
            after=after,
            version=self._driver.version,
            module=self._driver.module,
            programs=tuple(needed),
        )
