"""The journal's lines that belong to no step."""

from nodeagent.model.log import log
from nodeagent.model.status import Status, outcome
from nodeagent.plan.plan import Plan


def _decisions(plan: Plan) -> object:
    """The plan's decisions without their reasons, which change as the work proceeds and are no news."""
    return (
        plan.headline(),
        plan.driver.flavor,
        plan.driver.version,
        plan.fabric.enabled,
        plan.allocator,
        plan.features,
    )


class Story:
    """Logs the plan whenever its decisions change, and each milestone when it is reached."""

    def __init__(self) -> None:
        self._told: object = None

    def tell(self, plan: Plan | None, before: Status, status: Status) -> None:
        if plan and status["story"] and (decisions := _decisions(plan)) != self._told:
            self._told = decisions
            for line in status["story"]:
                log.info(line, step="plan")
            for line in plan.warnings:
                log.warning(line, step="plan")
        driver_is_new = outcome(status, "driver") is True and outcome(before, "driver") is not True
        if driver_is_new and status["state"] != "no-gpu":
            log.info("the driver is ready")
        if status["state"] == "ready" and before["state"] != "ready":
            log.info(f"the node is ready: {status['conditions'][0]['message']}")
