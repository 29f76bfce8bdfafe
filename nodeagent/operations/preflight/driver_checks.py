"""`preflight`'s checks of the GPUs and the driver: what the host shows now of a start that would fail."""

from nodeagent.model.errors import Cause, Failure
from nodeagent.nvidia.kernel import first_cause, obstacles
from nodeagent.nvidia.kernel.rules import Obstacle
from nodeagent.plan.plan import Plan

# The agent replaces these files itself when it installs a driver.
_REPAIRED_BY_INSTALL = (Cause.DRIVER_FILES_MISSING, Cause.GSP_FIRMWARE_MISSING)


def _worst(found: list[Obstacle]) -> Failure | None:
    """The first cause, with the messages of all that are as bad."""
    worst = [each for each in found if each.blocks] or found
    if not worst:
        return None
    failure = worst[0].failure()
    return Failure(failure.cause, "; ".join(each.message for each in worst), severity=failure.severity)


def gpu_problem(plan: Plan) -> Failure | None:
    """A GPU with no address for a BAR, one that the loaded driver did not take, or one that another has."""
    facts, ignored = plan.facts, plan.hardware.ignored
    cards = [gpu for gpu in facts.gpus or () if gpu.address not in ignored]
    of_bars = [obstacles.of_bar(gpu) for gpu in cards if not gpu.reserved]
    bars = _worst([obstacle for obstacle in of_bars if obstacle])
    if bars and bars.severity == "error":
        return bars
    keeps_loaded_driver = facts.driver.loaded and plan.driver.found
    if keeps_loaded_driver and (logged := _worst(first_cause.logged_obstacles(cards))):
        return logged
    owned = [f"{gpu.driver} owns {gpu.address}" for gpu in cards if gpu.driver not in (None, "nvidia")]
    if owned:
        why = f"{', '.join(owned)}; nouveau and nova_core are unloaded if idle, and others are left alone"
        return Failure(Cause.GPU_CLAIMED, why, severity="warning")
    return bars


def driver_problem(plan: Plan) -> Failure | None:
    """A setting that disables a module, or a file of the driver's that is missing or has a leftover twin."""
    facts = plan.facts
    found = [each for each in obstacles.find(facts, plan.hardware.ignored) if not each.pci]
    installs = plan.driver.source != "preinstalled" and not plan.driver.found
    foreign_module = facts.driver.loaded and facts.driver.loaded.version != facts.installed_by_agent
    if installs and (facts.driver.library or not foreign_module):
        found = [each for each in found if each.cause not in _REPAIRED_BY_INSTALL]
    return _worst(found)
