"""Stages a driver and records the wish for it. The daemon swaps it in, and goes on after a crash."""

import shutil
import time
from argparse import Namespace
from dataclasses import replace

from nodeagent import paths
from nodeagent.cli import render
from nodeagent.cli.control import nudge, refuse_if_paused
from nodeagent.cli.follow import Story
from nodeagent.cli.privileges import require_root
from nodeagent.config.schema import Config
from nodeagent.daemon import upgrades
from nodeagent.engine.attempt import converge
from nodeagent.engine.retry import retried
from nodeagent.errors import Cause, Failure
from nodeagent.facts import Facts, Release, Upgrade, satisfies
from nodeagent.host import configfiles, files, inventory, locks, proxy, records, statusfile
from nodeagent.plan import inputs, planner
from nodeagent.steps import Host, replacement
from nodeagent.steps.grid import RunfileInstalled
from nodeagent.steps.packages import DriverPackages
from nodeagent.steps.sysexts import SysextsMerged


def begin(command: str) -> tuple[Config, Facts, Release]:
    """And the release that is in use."""
    require_root(command)
    refuse_if_paused()
    if (status := statusfile.current())["state"] == "stopped":
        raise Failure(Cause.AGENT_NOT_RUNNING, f"the daemon carries out the {command}")
    if locks.take(paths.UPGRADE_LOCK) is None or (records.is_upgrading() and not status["error"]):
        raise Failure(Cause.UPGRADE_REFUSED, "another upgrade is under way")
    config, facts = configfiles.load().config, inventory.gather()
    if not (module := facts.driver.loaded or facts.driver.usable):
        raise Failure(
            Cause.UPGRADE_REFUSED, "no driver is installed; set driver.version and run `nodeagent start`"
        )
    record = inputs.upgrade_in_force(config, facts)
    if record and record.phase == "swapping" and record.previous:
        return config, facts, record.previous
    return config, facts, Release(module.version, record.now.tag if record else None)


def record_for(config: Config, facts: Facts, target: Release, previous: Release | None) -> Upgrade:
    module = facts.driver.usable or facts.driver.loaded
    return Upgrade(
        now=target,
        previous=previous,
        judges_allocator=not upgrades.allocator_fails(statusfile.current()),
        module=module.kind if module else None,
        configured=config.driver.version,
        system=facts.system.release,
    )


def _stage(plan: planner.Plan, wanted: str, keep_old: bool) -> Release:
    for step in plan.steps:
        if isinstance(step, DriverPackages) and step.installs_driver:
            return Release(retried(lambda: step.stage(keep_old), step.retry_seconds))  # noqa: B023
        if isinstance(step, SysextsMerged | RunfileInstalled):
            converge(replace(step, cache_only=True), Host())
            if isinstance(step, RunfileInstalled):
                return Release(step.runfile.version)
            return Release(wanted, wanted)
    if (found := plan.facts.driver.usable) and satisfies(found.version, wanted):
        return Release(found.version)  # Somebody else has installed it, and it has yet to be loaded.
    raise Failure(
        Cause.UPGRADE_REFUSED, f"the driver here is not the agent's to install: {plan.driver.reason}"
    )


def carry_out(record: Upgrade, options: Namespace) -> int:
    replacement.refuse_if_busy(upgrading=True)
    records.save(paths.UPGRADE, record)
    began = time.monotonic()
    nudge()
    story = Story()
    while (now := records.upgrade() or record).phase != "done":
        status = statusfile.current()
        if status["checkedSince"] >= began:
            story.tell(status, "ready")
            stuck = (
                upgrades.error_of(now, status)
                if not now.previous and status["upgrade"] == now.phase
                else None
            )
            if status["state"] == "reboot-required" and status["error"]:
                raise Failure(
                    Cause.REBOOT_REQUIRED, "; ".join(filter(None, (now.failure, status["error"]["message"])))
                )
            if stuck:
                why = f"driver {now.now.driver} failed with E{stuck['code']}: {stuck['message']}"
                raise Failure(
                    Cause.UPGRADE_FAILED, "; ".join(filter(None, (now.failure, why, "there is no way back")))
                )
        if time.monotonic() > began + options.timeout:
            raise Failure(Cause.WAIT_TIMED_OUT, f"the change to {now.now.driver} goes on")
        time.sleep(0.1)
    story.clear()
    if now.failure:
        raise Failure(Cause.UPGRADE_FAILED, f"{now.failure}; driver {now.now.driver} is back")
    previous = now.previous.driver if now.previous else None
    document = {"driver": now.now.driver, "previous": previous, "changed": True}
    render.report(options.output, document, [f"driver {now.now.driver} is in use"])
    return 0


def run(options: Namespace) -> int:
    config, facts, current = begin("upgrade")
    proxy.adopt_environment_file()
    # On its branch already, a node moves on only for a full version.
    if (
        satisfies(current.driver, options.to)
        and facts.driver.library == current.driver
        and not records.is_upgrading()
    ):
        document = {"driver": current.driver, "previous": None, "changed": False}
        render.report(options.output, document, [f"driver {current.driver} is in use already"])
        return 0
    wish = replace(record_for(config, facts, Release(options.to, options.to), current), phase="done")
    plan = planner.plan(config, replace(facts, upgrade=wish))
    target = _stage(plan, options.to, keep_old=not options.without_rollback)
    recorded = [facts.upgrade.previous.driver] if facts.upgrade and facts.upgrade.previous else []
    for name in set(files.listing(paths.KEPT) or []) - {target.driver, current.driver, *recorded}:
        shutil.rmtree(paths.KEPT / name)
    if options.stage_only:
        document = {"driver": current.driver, "staged": target.driver, "changed": False}
        render.report(options.output, document, [f"driver {target.driver} is staged"])
        return 0
    has_way_back = not options.without_rollback and facts.driver.library == current.driver
    return carry_out(record_for(config, facts, target, current if has_way_back else None), options)
