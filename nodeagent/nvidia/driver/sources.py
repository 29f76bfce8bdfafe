"""Where the driver comes from, and whether the one that is there stays."""

from dataclasses import replace

from nodeagent.config import rules as config_rules
from nodeagent.config.schema import Config, Runfile
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.facts import Facts, KernelModule, branch_of, satisfies
from nodeagent.nvidia.driver import systems
from nodeagent.nvidia.driver.choice import DriverChoice, Source, objection
from nodeagent.nvidia.driver.packages import managers
from nodeagent.nvidia.gpu_table import Gpu

_OLDEST_GRID_BRANCH = 580
_SET_BY_OS = "each release of the OS has its own"


def runfile(config: Config, version: str) -> Runfile | None:
    return next(
        (r for r in config.sources.runfiles + systems.DATA.runfiles if satisfies(r.version, version)), None
    )


def sysext_repository(config: Config, facts: Facts) -> str | None:
    system, named = systems.system(facts), config.sources.sysext.repository
    if not (system.sysexts or config.driver.source == "sysext"):
        return None
    return named or system.sysext_repository


def driver_sysexts(config: Config) -> dict[str, str]:
    names = config_rules.first_set([config.sources.sysext, systems.DATA.sysext])
    return {flavor: getattr(names, flavor) for flavor in ("open", "proprietary", "grid")}


def _possible(config: Config, facts: Facts, choice: DriverChoice) -> list[Source]:
    """The preferred one first."""
    system, grid, version = systems.system(facts), choice.flavor == "grid", choice.version or ""
    built = not grid or branch_of(version) <= system.grid_branch
    possible: dict[Source, object] = {
        "packages": system.family and built,
        "runfile": grid and system.runfiles and facts.arch == "x86_64" and runfile(config, version),
        "sysext": sysext_repository(config, facts) and (built or not system.sysexts),
    }
    return [source for source, works in possible.items() if works]


def _unwanted(
    config: Config, facts: Facts, kinds: tuple[Gpu, ...], choice: DriverChoice, found: KernelModule
) -> str | None:
    driver = config.driver
    if choice.flavor == "grid" and not facts.driver.grid:
        return "it is not GRID"
    if found.kind and ({"open", "proprietary"} - {found.kind}) & {driver.flavor, driver.kernel_module_type}:
        return "the configuration asks for the other module"
    if driver.version and not satisfies(found.version, driver.version):
        asker = "an upgrade" if facts.upgrade and facts.upgrade.overrides else "the configuration"
        return f"{asker} asks for {driver.version}"
    return objection(kinds, found.kind, branch_of(found.version))


def _keep(
    config: Config, facts: Facts, choice: DriverChoice, found: KernelModule, source: Source
) -> DriverChoice:
    """A driver that works stays, also where the tables would now choose another."""
    ours = source != "preinstalled"
    module = found.kind or choice.module or "open"
    flavor = "grid" if facts.driver.grid else module
    if flavor != choice.flavor or not ours:
        choice = replace(
            choice, flavor="grid" if facts.driver.grid else module, reason="it is already installed"
        )
    version = (config.driver.version or str(branch_of(found.version))) if ours else found.version
    if source == "sysext" and not config.driver.version:
        choice = replace(choice, version=None, version_reason=_SET_BY_OS)
    elif version != choice.version:
        choice = replace(choice, version=version, version_reason="it is already installed")
    return replace(choice, module=module, found=True, source=source)


def _baked(facts: Facts) -> KernelModule | None:
    """The module of an AKS image. DKMS built it, so under Secure Boot it counts only if it has loaded."""
    return facts.baked if facts.driver.loaded or not facts.secure_boot else None


def _as_packaged(config: Config, facts: Facts, kinds: tuple[Gpu, ...], choice: DriverChoice) -> DriverChoice:
    """Fits the choice to what the repositories are known to have, or refuses it."""
    system, branch = systems.system(facts), branch_of(choice.version or "")
    built_in = not (config.sources.offline or managers.repository(config, facts, "nvidia").named)
    if built_in and branch < system.oldest_branch:
        raise Failure(
            Cause.NO_DRIVER_FOR_OS,
            f"the driver must be of branch {branch}, because {choice.version_reason}, "
            f"but NVIDIA's repository for {system.title} begins with branch {system.oldest_branch}",
        )
    if choice.flavor != "proprietary" or branch < systems.DATA.open_only_from_branch:
        return choice
    why = f"branch {branch} has no proprietary module"
    if "proprietary" in (config.driver.flavor, config.driver.kernel_module_type):
        raise Failure(Cause.IMPOSSIBLE_DRIVER, f"{why}; set driver.kernelModuleType to open first")
    if refusal := objection(kinds, "open", branch):
        raise Failure(Cause.IMPOSSIBLE_DRIVER, f"{why}, and {refusal}")
    return replace(choice, flavor="open", module="open", reason=why)


def _warned(choice: DriverChoice, warning: str) -> DriverChoice:
    return replace(choice, warnings=(*choice.warnings, warning))


def with_source(config: Config, facts: Facts, kinds: tuple[Gpu, ...], choice: DriverChoice) -> DriverChoice:
    choice = _with_source(config, facts, kinds, choice) if kinds else choice
    if choice.flavor == "grid" and choice.version and branch_of(choice.version) < _OLDEST_GRID_BRANCH:
        return _warned(
            choice, f"GRID {choice.version} is older than Azure's hosts support, and may stop working"
        )
    return choice


def _with_source(config: Config, facts: Facts, kinds: tuple[Gpu, ...], choice: DriverChoice) -> DriverChoice:
    asked, system = config.driver.source, systems.system(facts)
    found = facts.driver.usable or _baked(facts)
    possible = [source for source in _possible(config, facts, choice) if asked in ("auto", source)]
    unwanted = _unwanted(config, facts, kinds, choice, found) if found else None
    if found and not unwanted:
        noted = found.version == facts.installed_by_agent
        if possible[:1] == ["sysext"]:
            noted = bool(facts.sysexts_by_agent & set(driver_sysexts(config).values()))
        ours = possible and noted and facts.driver.grid == (choice.flavor == "grid")
        return _keep(config, facts, choice, found, possible[0] if ours else "preinstalled")

    if not possible:
        what = f"{'GRID' if choice.flavor == 'grid' else 'driver'} {choice.version}"
        if asked not in ("auto", "preinstalled") or (asked == "auto" and choice.flavor == "grid"):
            how = "" if asked == "auto" else f" from the source {asked}"
            raise Failure(Cause.NO_DRIVER_FOR_OS, f"{system.title} has no {what}{how}, and none is installed")
        choice = replace(choice, source="preinstalled")
        return (
            choice
            if asked != "auto"
            else _warned(
                choice, f"nodeagent cannot install a driver on {system.title}; it must be there already"
            )
        )

    choice = replace(choice, source=possible[0])
    if choice.source == "packages":
        choice = _as_packaged(config, facts, kinds, choice)
    if found:
        needs_grid = any(gpu.virtual for gpu in kinds) and not facts.driver.grid
        works = not (objection(kinds, found.kind, branch_of(found.version)) or needs_grid)
        choice = replace(choice, may_replace=True, stopgap=works)
        choice = _warned(
            choice,
            f"the installed {found.kind or 'NVIDIA'} driver {found.version} is to be replaced: {unwanted}",
        )
    if choice.source == "sysext":
        if facts.system.release == "":
            raise Failure(
                Cause.NO_VERSION_ID, "sysexts are tagged with the VERSION_ID of os-release, and there is none"
            )
        if not config.driver.version:
            choice = replace(choice, version=None, version_reason=_SET_BY_OS)
    elif facts.secure_boot and config.driver.build != "dkms":
        rules = systems.packages(config, facts, branch_of(choice.version or ""))
        if choice.source == "runfile" or not any(rule.precompiled for rule in rules):
            raise Failure(
                Cause.UNSIGNED_MODULE,
                f"Secure Boot is on, and {system.title} has no signed {choice.flavor} module",
            )
    return choice
