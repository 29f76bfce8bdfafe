"""A driver.version that differs from the driver in use.

The node's steps stay planned for the driver in use, and one more step prepares the change beside them. That
step ends by writing the record that `nodeagent upgrade` writes, so both take one path from there on.
"""

from dataclasses import dataclass, replace

from nodeagent.config.rules import needs_open_module
from nodeagent.config.schema import Config
from nodeagent.model.errors import Failure
from nodeagent.model.facts import Facts, Release, Upgrade, satisfies
from nodeagent.nvidia.driver import sources
from nodeagent.nvidia.driver.change.staging import Download
from nodeagent.nvidia.driver.change.steps import DriverOverridden, DriverStaged, RolledBack, SwapBegun
from nodeagent.nvidia.driver.choice import DriverChoice
from nodeagent.nvidia.driver.steps import driver_sources
from nodeagent.nvidia.hardware import Hardware
from nodeagent.nvidia.host import HostStep
from nodeagent.plan import decide, features, inputs


@dataclass(frozen=True)
class Present:
    """What the node's steps are planned for now, and the steps that concern a change of driver."""

    config: Config
    driver: DriverChoice
    steps: tuple[HostStep, ...] = ()


def record_of_present(configured: str | None, facts: Facts, in_use: Release) -> Upgrade:
    """The record in force, brought up to date. A node with none gets one that decides nothing."""
    record = facts.upgrade or Upgrade(now=in_use, phase="done", configured=configured, overrides=False)
    if not record.is_under_way:
        record = replace(record, now=in_use)
    untagged = record.untagged if in_use.tag else in_use.driver
    return replace(record, system=facts.system.release, untagged=untagged)


def download(config: Config, facts: Facts, hardware: Hardware, record: Upgrade, wanted: str) -> Download:
    """What to fetch to go from the record's driver to `wanted`. `config` must name that version."""
    is_the_os_own = record.untagged is not None and satisfies(record.untagged, wanted)
    target = Release(wanted, None if is_the_os_own else wanted)

    # The steps are planned as if the node's record named the target already.
    upgraded = replace(facts, upgrade=Upgrade(now=target, phase="done"))
    driver = decide.driver(config, upgraded, hardware)
    decisions = decide.decisions(config, upgraded, hardware, driver, plugin=None)
    old = record.now
    return Download(
        target=target,
        old=old,
        sources=tuple(driver_sources(decisions)),
        old_runfile=sources.runfile(config, old.driver),
        spared=frozenset(each.driver for each in (record.previous, record.staged) if each),
    )


def _choice_of_old(
    config: Config, facts: Facts, hardware: Hardware, target: DriverChoice
) -> DriverChoice | None:
    """The choice of driver that keeps the installed one.

    None where that driver cannot serve under the other settings, and so is no way back.
    """
    if (target.flavor == "grid") != facts.driver.grid:
        return None
    try:
        old = decide.driver(config, facts, hardware)
    except Failure:  # These GPUs cannot run it, as after a resize.
        return None
    lacks_open_module = needs_open_module(config) and old.module == "proprietary"
    return old if old.found and not lacks_open_module else None


def version_reason(record: Upgrade) -> str:
    """Why a node has the driver that its record decides."""
    if record.failure:
        return "a change of driver was rolled back"
    return "`upgrade` or `rollback` chose it" if record.overrides else "driver.version says so"


def _working_release(facts: Facts) -> Release | None:
    """The driver that serves, or that will as soon as it is loaded."""
    driver = facts.driver
    module = driver.usable
    if not (facts.driver_has_worked and module and module.version == driver.library):
        return None
    if driver.loaded and driver.loaded.version != driver.library:
        return None
    return Release(module.version, facts.upgrade.now.tag if facts.upgrade else None, module.kind)


def _notices(configured: str | None, facts: Facts, record: Upgrade) -> tuple[HostStep, ...]:
    """The steps that report a rollback, or that a command has overridden driver.version."""
    if record.is_under_way:
        return ()
    in_use = facts.driver.usable.version if facts.driver.usable else record.now.driver
    steps: list[HostStep] = []
    if record.failure:
        steps.append(RolledBack(why=record.failure, driver=in_use))
    if record.overrides and configured and not satisfies(in_use, configured):
        steps.append(DriverOverridden(configured=configured, driver=in_use))
    return tuple(steps)


def _preparation(
    wanted: str, config: Config, facts: Facts, hardware: Hardware, target: DriverChoice, in_use: Release
) -> HostStep:
    """The step that downloads the wanted driver or, once that is staged, begins the swap."""
    record = record_of_present(wanted, facts, in_use)
    # Precompiled modules go with one kernel, and the way back with one driver.
    circumstances = f"{target.flavor} {wanted} from {target.source} on {facts.kernel} over {in_use.driver}"
    if record.staged and record.staged_for == circumstances:
        return SwapBegun(
            record=record,
            target=replace(record.staged, module=target.module),
            needs_reboot=facts.azure and bool(facts.switches),
            users=features.DRIVER_USERS,
        )
    return DriverStaged(
        record=record,
        download=download(config, facts, hardware, record, wanted),
        circumstances=circumstances,
    )


def present(
    configured: str | None, config: Config, facts: Facts, hardware: Hardware, target: DriverChoice
) -> Present:
    """Decides whether the node's steps are planned for the target, or for the driver that is still in use.

    `configured` is driver.version as written. `config` and `target` are what the node should reach.
    """
    if facts.gpus is None:  # A plan for another machine, or for an image.
        return Present(config, target)
    if facts.upgrade and facts.upgrade.decides_version:
        return Present(config, target, _notices(configured, facts, facts.upgrade))
    in_use = _working_release(facts)
    if not (configured and in_use) or satisfies(in_use.driver, configured):
        return Present(config, target)
    old_config = inputs.with_driver(config, in_use.driver, in_use.module)
    if not (old := _choice_of_old(old_config, facts, hardware, target)):
        return Present(config, target)
    return Present(old_config, old, (_preparation(configured, config, facts, hardware, target, in_use),))
