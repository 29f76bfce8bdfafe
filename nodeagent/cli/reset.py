from argparse import Namespace

from nodeagent.cli import render
from nodeagent.kube import kubelet
from nodeagent.kube.kubeconfig import Unreachable
from nodeagent.model import paths
from nodeagent.model.errors import Cause, Failure
from nodeagent.nvidia.driver import systems
from nodeagent.nvidia.driver.packages.managers import manager_for
from nodeagent.operations import inputs
from nodeagent.operations.privileges import require_root
from nodeagent.operations.reset import removal
from nodeagent.outputs import metrics, node
from nodeagent.outputs.reboot_sentinel import REBOOT_MARK
from nodeagent.plan import inventory
from nodeagent.system import files
from nodeagent.system.units import systemd


def run(options: Namespace) -> int:
    require_root("reset")
    config, facts = inputs.configuration_in_force(files.ROOT)[0], inventory.gather()
    manager = manager_for(config, facts, "nvidia") if systems.system(facts).family else None
    removal.refuse_if_busy(options.keep_driver)
    systemd.stop(paths.SERVICE, Cause.UNIT_START_FAILED)
    left = removal.remove(manager, config.kubelet, options.keep_driver)
    try:
        files.remove_file(metrics.file_for(config))
    except OSError as error:
        left.append(f"the metrics file: {error}")
    if files.read(config.reboot.sentinel) == REBOOT_MARK:
        files.remove_file(config.reboot.sentinel)
    try:
        if running := kubelet.find():
            node.update(
                running.kubeconfig(config.kubelet), running.node_name(config.kubelet), node.NOTHING, None
            )
    except (Unreachable, Failure) as error:
        left.append(f"the Node's labels and condition: {error}")
    lines = [*(f"left: {text}" for text in left), "the agent is reset, and stopped"]
    render.report(options.output, {"keptDriver": options.keep_driver, "left": left}, lines)
    return 0
