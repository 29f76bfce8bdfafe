"""Whether the kernel that boots next has the module too. The node works meanwhile, so this only warns."""

from dataclasses import dataclass

from nodeagent.engine.step import Drifted, Fine, Verdict
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.status import Milestone
from nodeagent.nvidia.driver import driverfiles
from nodeagent.nvidia.driver.packages.recipes import Recipe
from nodeagent.nvidia.driver.packages.transactions import (
    build_module,
    build_tools,
    clear_half_unpacked,
    headers,
    install,
    vetted,
)
from nodeagent.nvidia.host import Host, HostStep
from nodeagent.system import files
from nodeagent.system.packages.contract import Manager, Package, Request


def survives_reboot() -> str:
    """Say that the newest kernel has the driver's module, or raise the Failure that its boot would meet."""
    kernel = driverfiles.newest_kernel()
    module = driverfiles.on_disk(files.ROOT, kernel)
    library = driverfiles.find_driver().library
    if not module:
        raise Failure(Cause.NO_KERNEL_PACKAGE, f"the newest kernel, {kernel}, has no NVIDIA module")
    if module.version != library:
        raise Failure(
            Cause.DRIVER_MISMATCH,
            f"kernel {kernel} has module {module.version}, and the library is {library}",
        )
    return f"the newest kernel, {kernel}, has module {module.version}"


def _warning(failure: Failure, why: str = "") -> Failure:
    message = f"{why or failure.message}; the node works now, but may not survive a reboot"
    return Failure(failure.cause, message, severity="warning")


@dataclass(frozen=True, kw_only=True)
class NextKernelReady(HostStep):
    id: str = "next-kernel"
    summary: str = "next kernel"
    milestone: Milestone = "none"
    manager: Manager | None  # None where the driver is not the agent's to extend.
    recipes: tuple[Recipe, ...]
    cause = Cause.NO_KERNEL_PACKAGE
    interval = 300
    backoff = 60

    def check(self, host: Host) -> Verdict:
        try:
            return Fine(survives_reboot())
        except Failure as failure:
            if self.manager and failure.cause is self.cause:
                return Drifted(failure.message)
            raise _warning(failure) from None

    def apply(self, host: Host) -> None:
        assert self.manager
        kernel = driverfiles.newest_kernel()
        try:
            with self.manager.session():
                self._add_module(self.manager, kernel)
            survives_reboot()
        except (Failure, OSError) as error:
            failure = Failure.of(error)
            raise _warning(
                failure, f"no module could be added for the newest kernel, {kernel}: {failure.message}"
            ) from None

    def _add_module(self, manager: Manager, kernel: str) -> None:
        installed = manager.installed()
        version = driverfiles.find_driver().library or ""
        recipe = self._precompiled_recipe(installed)
        if recipe and "{kernel}" not in recipe.module:
            raise Failure(
                self.cause, "its package would replace the running kernel's, so it is installed at that boot"
            )
        manager.update()
        if recipe:
            name = recipe.module_for(kernel)
            if not (exact := manager.precompiled(name, kernel).get(version)):
                raise Failure(self.cause, f"no repository has {name} for driver {version}")
            request = Request(exact={name: exact}, driver=version)
        else:
            want = headers(manager, kernel)
            if want.is_missing(installed) and not manager.offered(want.package):
                raise Failure(self.cause, f"no repository has {want.package}")
            names = build_tools(manager, kernel)
            if want.is_missing(installed):
                names.append(want.package)
            request = Request(newest=names)
        if request.exact or request.newest:
            clear_half_unpacked(manager)
            install(manager, request, vetted(manager, request))
        if not recipe and not driverfiles.on_disk(files.ROOT, kernel):
            build_module(manager, kernel)

    def _precompiled_recipe(self, installed: dict[str, Package]) -> Recipe | None:
        """The precompiled recipe whose libraries are installed. Without one, DKMS builds the module."""
        for recipe in self.recipes:
            if recipe.precompiled and all(name in installed for name in recipe.userspace):
                return recipe
        return None
