"""The journal's lines that belong to no step."""

from nodeagent.model.log import log
from nodeagent.model.status import Status, outcome
from nodeagent.plan.plan import Plan


def _decisions(plan: Plan) -> object:
    """Reasons change as the work proceeds, which is no cause to tell the story again."""
    return (
        plan.headline(),
        plan.driver.flavor,
        plan.driver.version,
        plan.fabric.enabled,
        plan.allocator,
        plan.features,
    )


class Story:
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
