"""Which driver, and whether fabric manager, each with its reason."""

from dataclasses import dataclass
from typing import Literal

from nodeagent.config.rules import needs_open_module
from nodeagent.config.schema import Config
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.facts import Facts, Module, branch_of
from nodeagent.nvidia import gpu_table
from nodeagent.nvidia.driver import systems
from nodeagent.nvidia.gpu_table import Gpu
from nodeagent.nvidia.hardware import Hardware

Source = Literal["packages", "sysext", "runfile", "preinstalled", "none"]
Flavor = Literal["open", "proprietary", "grid", "none"]
_FIRST_OPEN_BRANCH = 515


@dataclass(frozen=True, kw_only=True)
class DriverChoice:
    flavor: Flavor
    reason: str
    module: Module | None = None
    source: Source = "none"
    version: str | None = None
    version_reason: str = ""
    found: bool = False  # Whether it is on the machine already.
    may_replace: bool = False  # Whether a driver that is already installed may be removed for this one.
    old_driver_can_serve: bool = False  # Whether that one works, and can serve meanwhile.
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class FabricChoice:
    enabled: bool
    reason: str
    warnings: tuple[str, ...] = ()


def _title(gpu: Gpu) -> str:
    return f"{gpu.name} ({gpu.architecture})" if gpu.listed else gpu.architecture


def why_unsupported(kinds: tuple[Gpu, ...], module: Module | None, branch: int | None) -> str | None:
    """Why these GPUs cannot run that module on that branch. None if they can."""
    for gpu in kinds:
        if module and module not in gpu.modules:
            return f"{_title(gpu)} cannot run the {module} module"
        if branch and branch > gpu.max_branch:
            return f"{_title(gpu)} is not supported after branch {gpu.max_branch}"
        if branch and branch < gpu.min_branch:
            return f"{_title(gpu)} needs branch {gpu.min_branch} or later"
    if module == "open" and branch and branch < _FIRST_OPEN_BRANCH:
        return f"there is no open module before branch {_FIRST_OPEN_BRANCH}"
    return None


def _module_set_by(config: Config) -> tuple[Module, str] | None:
    """The module that the configuration names, and the key under `driver` that does."""
    for key, asked in (
        ("flavor", config.driver.flavor),
        ("kernelModuleType", config.driver.kernel_module_type),
    ):
        if asked == "open" or asked == "proprietary":
            return asked, key
    return None


def _by_only_module(kinds: tuple[Gpu, ...]) -> dict[Module, Gpu]:
    """For each module, a GPU that runs no other."""
    return {gpu.modules[0]: gpu for gpu in kinds if len(gpu.modules) == 1}


def _module(config: Config, facts: Facts, kinds: tuple[Gpu, ...]) -> tuple[Module, str]:
    """The kernel module for these GPUs, and the reason."""
    if named := _module_set_by(config):
        module, key = named
        # An upgrade's record is laid over the configuration as driver.kernelModuleType.
        if key == "kernelModuleType" and facts.upgrade and facts.upgrade.decides_version:
            return module, "an upgrade keeps the module that it found"
        return module, f"driver.{key} says so"
    if only := _by_only_module(kinds):
        module, gpu = next(iter(only.items()))
        return module, f"{_title(gpu)} runs no other"
    for gpu in kinds:
        if gpu.modules[0] != "proprietary":
            continue
        if feature := needs_open_module(config):
            return "open", f"{feature} needs it"
        return "proprietary", f"it is the one that clouds run on {_title(gpu)}"
    return "open", f"{_title(kinds[0])} supports it"


def _grid_reason(config: Config, hardware: Hardware) -> str | None:
    """Why the driver must be GRID. None if it need not be."""
    family, flavor = hardware.family, config.driver.flavor
    if family and family.grid == "required":
        reason = f"{hardware.sku} is a vGPU size"
    elif any(gpu.virtual for gpu in hardware.kinds):
        reason = "the PCI subsystem id is that of a vGPU"
    elif flavor == "grid" and family and family.grid == "no":
        raise Failure(Cause.IMPOSSIBLE_DRIVER, f"Azure has no GRID driver for {hardware.sku}")
    else:
        return "driver.flavor says so" if flavor == "grid" else None
    if flavor not in ("auto", "grid"):
        raise Failure(
            Cause.IMPOSSIBLE_DRIVER, f"{reason}, which the {flavor} driver cannot run; it needs grid"
        )
    return reason


def _unlisted_and_new(kinds: tuple[Gpu, ...]) -> list[Gpu]:
    return [gpu for gpu in kinds if not gpu.listed and gpu.modules == ("open",)]


def _version(config: Config, facts: Facts, kinds: tuple[Gpu, ...], grid: bool) -> tuple[str, str]:
    """The driver's version or branch, and the reason."""
    if config.driver.version:
        return config.driver.version, "driver.version says so"
    if grid:
        return str(kinds[0].grid_branch), f"it is the GRID branch for {_title(kinds[0])}"
    system = systems.system(facts)
    branch, reason = system.branch, f"it is the default on {system.title}"
    library = facts.driver.library
    has_module = facts.driver.on_disk or facts.driver.loaded
    if library and not has_module:
        # As after a kernel update, which leaves the libraries with no module.
        branch, reason = branch_of(library), "its libraries are already installed"
    if _unlisted_and_new(kinds):
        branch, reason = gpu_table.DATA.newest_branch, "a GPU that no table lists needs the newest"
    for gpu in kinds:
        if branch < gpu.min_branch:
            branch, reason = gpu.min_branch, f"it is the first for {_title(gpu)}"
    for gpu in kinds:
        if branch >= gpu.max_branch:
            branch, reason = gpu.max_branch, f"it is the last for {_title(gpu)}"
    return str(branch), reason


def branch_warnings(config: Config, facts: Facts) -> list[str]:
    """A warning for a driver.version that may not exist. It is no refusal, because new branches do come."""
    if not config.driver.version:
        return []
    branch = branch_of(config.driver.version)
    known = gpu_table.known_branches(config)
    is_installed = facts.driver.library is not None and branch_of(facts.driver.library) == branch
    if branch in known or is_installed:
        return []
    nearest = min(sorted(known), key=lambda each: abs(each - branch))
    return [f"no table knows driver branch {branch}, so it may not exist; the nearest is {nearest}"]


def is_set_by_operator(config: Config) -> bool:
    """Whether the configuration names the driver's flavor, module or version."""
    driver = config.driver
    return driver.flavor != "auto" or driver.kernel_module_type != "auto" or driver.version is not None


def best_for(config: Config, facts: Facts, kinds: tuple[Gpu, ...]) -> tuple[Module, int]:
    """The module and the branch that these GPUs would get if they were the only ones."""
    module, _ = _module(config, facts, kinds)
    version, _ = _version(config, facts, kinds, grid=False)
    return module, branch_of(version)


def _refuse_conflict(config: Config, facts: Facts, hardware: Hardware) -> None:
    """Raises where no driver runs all of the cards, whatever the configuration asks for."""
    kinds = hardware.kinds
    oldest = min(kinds, key=lambda gpu: gpu.max_branch)
    newest = max(kinds, key=lambda gpu: gpu.min_branch)
    only = _by_only_module(kinds)
    if len(only) > 1:
        oldest, old_limit = only["proprietary"], "runs only the proprietary module"
        newest, new_limit = only["open"], "only the open"
    elif oldest.max_branch < newest.min_branch:
        old_limit = f"is not supported after branch {oldest.max_branch}"
        new_limit = f"needs {newest.min_branch} or later"
    else:
        return

    def located(kind: Gpu) -> str:
        cards = [card for card in facts.gpus or () if card.address not in hardware.ignored]
        addresses = [c.address for c in cards if gpu_table.gpu(config, c.device, c.subsystem) == kind]
        return f"{_title(kind)} at {', '.join(addresses)}"

    raise Failure(Cause.GPUS_CONFLICT, f"{located(oldest)} {old_limit}, and {located(newest)} {new_limit}")


def _why_no_driver(hardware: Hardware) -> str:
    if hardware.ignored:
        return "ignoreGpus names every NVIDIA GPU"
    if hardware.count is None:
        return "neither the PCI bus nor the size is known"
    if hardware.sku and not hardware.family:
        return f"{hardware.sku} is not a size that has NVIDIA GPUs"
    return "this machine has no NVIDIA GPU"


def choose_driver(config: Config, facts: Facts, hardware: Hardware) -> DriverChoice:
    """Choose the driver's flavor, module and version. `sources.with_source` adds where it comes from."""
    kinds = hardware.kinds
    if not kinds:
        return DriverChoice(flavor="none", reason=_why_no_driver(hardware), warnings=hardware.warnings)

    _refuse_conflict(config, facts, hardware)
    grid_reason = _grid_reason(config, hardware)
    module, reason = _module(config, facts, kinds)
    all_run_proprietary = all("proprietary" in gpu.modules for gpu in kinds)
    if grid_reason and config.driver.kernel_module_type == "auto" and all_run_proprietary:
        module = "proprietary"
    version, version_reason = _version(config, facts, kinds, grid=bool(grid_reason))
    if why := why_unsupported(kinds, module, branch_of(version)):
        raise Failure(Cause.IMPOSSIBLE_DRIVER, why)
    unlisted = [
        f"no table lists this GPU, so it gets the rule for {gpu.architecture}"
        for gpu in _unlisted_and_new(kinds)
    ]
    return DriverChoice(
        flavor="grid" if grid_reason else module,
        reason=grid_reason or reason,
        module=module,
        version=version,
        version_reason=version_reason,
        may_replace=config.driver.version is not None or _module_set_by(config) is not None,
        warnings=(*hardware.warnings, *unlisted, *branch_warnings(config, facts)),
    )


def _fabric_by_hardware(facts: Facts, hardware: Hardware) -> FabricChoice:
    if board := next((gpu for gpu in hardware.kinds if gpu.external_fabric), None):
        return FabricChoice(False, f"on {board.name} it runs on the switch trays")
    if count := len(facts.switches):
        reason = f"{count} NVSwitches are present" if count > 1 else "an NVSwitch is present"
        return FabricChoice(True, reason)
    if board := next((gpu for gpu in hardware.kinds if gpu.fabric_manager), None):
        return FabricChoice(True, f"a {board.name} board has NVSwitches that PCI does not show")
    if hardware.family and hardware.family.fabric_manager:
        return FabricChoice(True, f"{hardware.sku} has NVSwitches")
    return FabricChoice(False, "this host has no NVSwitch of its own")


def choose_fabric(config: Config, facts: Facts, hardware: Hardware) -> FabricChoice:
    """Decide whether fabric manager runs. The configuration may overrule the hardware, with a warning."""
    if not hardware.kinds:
        return FabricChoice(False, "there is no NVIDIA GPU")
    found = _fabric_by_hardware(facts, hardware)
    asked = config.fabric_manager.enabled
    if asked == "auto" or asked == found.enabled:
        return found
    warning = f"fabricManager.enabled is {str(asked).lower()}, although {found.reason}"
    return FabricChoice(asked, "fabricManager.enabled says so", (warning,))
