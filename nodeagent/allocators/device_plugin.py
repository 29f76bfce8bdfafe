"""The device plugin, and how it shares the GPUs."""

import json
import re
import time
from dataclasses import dataclass
from pathlib import Path

from nodeagent.allocators import exclusive
from nodeagent.allocators.injection.strategy import Wishes
from nodeagent.allocators.injection.strategy import in_force as strategy_in_force
from nodeagent.allocators.pod_devices import PodDevice
from nodeagent.allocators.serving import Serves
from nodeagent.allocators.sharing import (
    FILE,
    Served,
    Strategy,
    StrategyChoice,
    document,
    in_force,
    usual_strategy,
)
from nodeagent.config.schema import DevicePlugin, TimeSlicing
from nodeagent.engine.step import Waiting
from nodeagent.kube import kubelet, plugins
from nodeagent.kube.kubelet import Kubelet
from nodeagent.kube.plugins import ALLOCATORS, DEVICE_PLUGIN, PLUGIN_SPEC
from nodeagent.model import events
from nodeagent.model.errors import Cause
from nodeagent.model.events import EVIDENCE
from nodeagent.model.log import log
from nodeagent.nvidia.host import Host
from nodeagent.nvidia.kernel import xids
from nodeagent.system.stored import state
from nodeagent.system.units import systemd


def only_adds_xids(in_force: str, wanted: str, configured: set[int]) -> bool:
    """Whether two drop-ins differ only by Xids that the built-in table has gained."""
    lists = r"(?<=_HEALTHCHECKS=)[0-9,]*"
    if re.sub(lists, "", in_force) != re.sub(lists, "", wanted):
        return False
    old, new = ([set(each.split(",")) for each in re.findall(lists, text)] for text in (in_force, wanted))
    known = {str(number) for number in configured}.union(*old)
    return all(before == after & known for before, after in zip(old, new, strict=True))


@dataclass(frozen=True, kw_only=True)
class DevicePluginServes(Serves):
    id: str = "device-plugin"
    summary: str = "device plugin"
    options: DevicePlugin
    slice_strategy: StrategyChoice | None  # None where slices are not the agent's business.
    pod_devices: tuple[PodDevice, ...]
    wishes: Wishes
    plugin = DEVICE_PLUGIN
    role = "allocator"
    cause = Cause.DEVICE_PLUGIN_FAILED
    watches = (
        *(each.unit for each in ALLOCATORS),
        *kubelet.UNITS,
        EVIDENCE,
        kubelet.DEVICE_PLUGINS,
        PLUGIN_SPEC,
        str(systemd.drop_in(DEVICE_PLUGIN.unit)),
        events.PLUGINS_ANSWER,
        events.POD_FILES,
    )
    interval = 300

    def _wanted(self, host: Host) -> tuple[Strategy, TimeSlicing]:
        survey, slicing = host.nvml.knowing(set(), self.nvml_seconds), self.options.time_slicing
        strategy = self.slice_strategy(survey) if self.slice_strategy else "none"
        return strategy, slicing if slicing.replicas > 1 else TimeSlicing()

    def _allowed(self, host: Host, running: Kubelet) -> tuple[Strategy, TimeSlicing]:
        """Renamed or replicated, a device that a pod holds would be handed out again."""
        (strategy, slicing), old = self._wanted(host), in_force(running)
        if (strategy, slicing) != old and plugins.pods_using_gpus(running, self.plugin):
            there = usual_strategy(host.nvml.knowing(set(), self.nvml_seconds))
            strategy, slicing = old[0] if there != "none" and old[0] in ("mixed", there) else strategy, old[1]
        host.memory(Served).time_slicing = slicing
        return strategy, slicing

    def _sharing(self, host: Host, running: Kubelet) -> str | None:
        content = document(*self._allowed(host, running), host.nvml.knowing(set(), self.nvml_seconds))
        return json.dumps({"version": "v1"} | content, indent=2) + "\n" if content else None

    def postponed(self, host: Host, running: Kubelet) -> Waiting | None:
        behind = in_force(running) != self._wanted(host)
        return (
            exclusive.refusal(running, self.plugin, "keeps sharing the GPUs as it does") if behind else None
        )

    def own_files(self, host: Host, running: Kubelet) -> dict[Path, str | None]:
        return {running.machine.file(FILE): self._sharing(host, running)}

    def settings(self, host: Host, running: Kubelet) -> str:
        # Variables, so that a site's own flags stay and win.
        # With device specs, the GPU is in the container's cgroup rules, and survives a daemon-reload.
        words = ["DRIVER_ROOT_CTR_PATH=/", "PASS_DEVICE_SPECS=true"]
        words += [f"DEVICE_LIST_STRATEGY={strategy_in_force(self.wishes).name}"]
        words += [device.variable for device in self.pod_devices if device.is_passed_in(running.machine)]
        # Its own list ignores 109, which needs a reset, and gives a GPU up for an application's 94.
        for variable, actions in (("DISABLE", xids.HARMLESS), ("ENABLE", ("reset", "replace", "lost"))):
            words.append(
                f"DP_{variable}_HEALTHCHECKS={','.join(map(str, xids.numbers_for(actions, self.health)))}"
            )
        words += [f"CONFIG_FILE={FILE}"] if self._sharing(host, running) else []
        return f"Environment={' '.join(words)}"

    def can_wait(self, running: Kubelet, in_force: str, wanted: str) -> bool:
        configured = {number for rule in self.health.xids for number in rule.numbers}
        return only_adds_xids(in_force, wanted, configured)

    def why_restart(self, running: Kubelet) -> str | None:
        """Name a device node that has come after the plugin's start, and that its grants lack."""
        machine = running.machine
        for device in self.pod_devices:
            if device.is_granted and device.is_passed_in(machine) and machine.seen(device.node).exists():
                # The grant tells, because a site's own flags outrank the agent's variables.
                sample = running.sample_grant()
                if sample and not device.is_granted(sample[1]):
                    return f"the plugin gives pods no {device.title}"
        return None

    def start(self, host: Host, running: Kubelet) -> None:
        after_boot = state.load().allocator == self.plugin.unit and not systemd.started_at(self.unit(running))
        opened = (running.device_plugins / "kubelet.sock").stat().st_mtime
        super().start(host, running)
        if after_boot:
            log.info(
                f"registered {time.time() - opened:.1f} s after kubelet opened its socket. "
                "GPU pods that kubelet admitted sooner end in UnexpectedAdmissionError; "
                "only a drain before the reboot rules that out"
            )
