"""The one loop: gather facts, plan, converge, publish, wait for an event."""

import os
import time
from contextlib import suppress

from pystemd.daemon import notify, watchdog_enabled

from nodeagent import __version__, paths
from nodeagent.config.schema import Config
from nodeagent.daemon import cluster, node
from nodeagent.daemon.events import RELOAD, STOP, Events
from nodeagent.daemon.report import report
from nodeagent.daemon.telemetry import Telemetry
from nodeagent.engine.graph import Engine
from nodeagent.errors import Cause, Failure
from nodeagent.host import configfiles, inventory, jobs, locks, proxy, statusfile, systemd
from nodeagent.log import log, log_failure
from nodeagent.plan import planner
from nodeagent.status import PASSED, Status, blank, outcome, stopped
from nodeagent.steps import HARDWARE, Host

_FACTS_SECONDS = 10.0
_KEPT = "the running configuration stays, but after a reboot the agent will not start with these files"


def _decisions(plan: planner.Plan) -> object:
    """Reasons change as the work proceeds, which is no cause to tell the story again."""
    return (
        plan.story()[0],
        plan.driver.flavor,
        plan.driver.version,
        plan.fabric.enabled,
        plan.allocator,
        plan.story()[5:],
    )


class Daemon:
    def __init__(self, config: Config, events: Events, began: float) -> None:
        self._config = config
        self._events = events
        self._host = Host()
        self._engine = Engine(self._host, events.wake)
        self._reporter = cluster.Reporter(events.wake)
        self._telemetry = Telemetry()
        self._labelled: tuple[object, dict[str, str] | None] = None, None
        self._plan: planner.Plan | None = None
        self._refusal: Failure | None = None
        self._bad_reload: list[str] = []
        self._asked = began
        self._status: Status = blank("starting")
        self._told: object = None
        self._facts_due = 0.0
        self._cannot_publish = False

    def run(self) -> None:
        heartbeat = watchdog_enabled(False) / 1e6 / 4 or _FACTS_SECONDS
        while True:
            notify(False, watchdog=1)
            if self._engine.collect() or time.monotonic() >= self._facts_due:
                self._replan()
            due = min(self._engine.advance(), self._facts_due)
            self._publish()
            watched = {event for entry in self._engine.progress.values() for event in entry.step.watches}
            events = self._events.wait(min(due - time.monotonic(), heartbeat), watched)
            if STOP in events:
                self._reporter.take_leave(stopped(self._status, statusfile.timestamp()))
                return
            if RELOAD in events:
                self._reload()
            if events & {HARDWARE, RELOAD}:
                self._facts_due = 0
            for event in events:
                self._engine.doubt(event)

    def _reload(self) -> None:
        self._asked = time.monotonic()
        try:
            config = configfiles.load().config
            planner.refuse_unworkable(config)
        except Failure as failure:
            log_failure(Failure(failure.cause, f"{failure.message}; {_KEPT}"))
            self._bad_reload = [f"E{failure.cause.code} {failure.message}; {_KEPT}"]
            return
        log.info("checking everything again" if config == self._config else "the configuration has changed")
        self._config, self._bad_reload = config, []
        with suppress(Failure):
            systemd.stop(jobs.REBOOT, Cause.UNIT_START_FAILED)  # A step that still needs one asks again.
        self._host.start_over()
        self._engine.start_over()

    def _replan(self) -> None:
        self._facts_due = time.monotonic() + _FACTS_SECONDS
        try:
            facts = inventory.gather()
            planner.refuse_unworkable(self._config)
            self._plan = (
                None if planner.needs_size(self._config, facts) else planner.plan(self._config, facts)
            )
            self._engine.follow(self._plan.steps if self._plan else planner.size_steps(self._config, facts))
            self._refusal = None
        except Exception as error:
            failure = Failure.of(error)
            if not self._refusal or self._refusal.message != failure.message:
                log_failure(failure, step="plan", exc_info=failure.cause is Cause.INTERNAL_ERROR)
            self._plan, self._refusal = None, failure
            self._engine.follow(())

    def _publish(self) -> None:
        before, progress = self._status, list(self._engine.progress.values())
        notices = [*self._bad_reload, *filter(None, [self._reporter.warning])]
        status = report(self._plan, progress, self._refusal, notices, before, statusfile.timestamp())
        status["checkedSince"] = (
            self._asked if self._engine.checked_since(self._asked) else before["checkedSince"]
        )
        self._tell_cluster(status)
        if status == before and not self._cannot_publish:
            return
        self._status = status
        self._tell(before, status)
        if self._config.aks.enabled:
            self._telemetry.record(status)
        try:
            statusfile.publish(status)
            self._cannot_publish = False
        except OSError as error:
            if not self._cannot_publish:
                log_failure(Failure.of(error))
            self._cannot_publish = True
        notify(False, status=f"{status['state']}: {status['conditions'][0]['message']}".replace("\n", " "))

    def _tell_cluster(self, status: Status) -> None:
        plan, config, survey = self._plan, self._config, self._host.nvml.last
        if status["state"] == "no-gpu" or not (plan or self._refusal or status["error"]):
            return self._reporter.tell(config.kubelet, node.NOTHING if status["gpus"]["pci"] else None)
        slicing = self._host.served.get("time-slicing")
        works = any(step["id"] == "cuda" and step["state"] in PASSED for step in status["steps"])
        # A survey from before that may be of a layout that is about to go.
        if (basis := (plan and plan.config, works and survey, slicing)) != self._labelled[0]:
            self._labelled = (
                basis,
                cluster.labels_of(plan, survey if works else None, slicing) if plan else None,
            )
        self._reporter.tell(
            config.kubelet, node.News(config.cluster, self._labelled[1], *node.condition_of(status))
        )

    def _tell(self, before: Status, status: Status) -> None:
        """The lines of the story that belong to no step."""
        if self._plan and (decisions := _decisions(self._plan)) != self._told and status["story"]:
            self._told = decisions
            for line in status["story"]:
                log.info(line, step="plan")
            for line in self._plan.warnings:
                log.warning(line, step="plan")
        if (
            outcome(status, "driver") is True
            and outcome(before, "driver") is not True
            and status["state"] != "no-gpu"
        ):
            log.info("the driver is ready")
        if status["state"] == "ready" != before["state"]:
            log.info(f"the node is ready: {status['conditions'][0]['message']}")


def serve() -> int:
    began = time.monotonic()
    events = Events()
    proxy.adopt_environment_file()
    if locks.take(paths.LOCK) is None:
        raise Failure(Cause.USAGE, f"another daemon holds {paths.LOCK}")
    # The last daemon's verdicts must not pass for this one's.
    statusfile.publish(blank("starting"))
    code = 0
    try:
        config = configfiles.load().config
    except Failure as failure:
        log_failure(failure)
        statusfile.publish(blank("stopped") | {"error": failure.document()})
        code = failure.cause.code
    else:
        log.info(f"nodeagent {__version__} is starting")
        notify(False, ready=1)
        Daemon(config, events, began).run()
        log.info("stopping; the driver, the plugin and any package job go on")
    notify(False, stopping=1)
    statusfile.publish(stopped(statusfile.last(), statusfile.timestamp()))
    os._exit(code)  # A step may be waiting in its thread, and every step is safe to cut short.
