"""Wires the subjects' steps and the features' steps into one graph."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from nodeagent.allocators import plugin_sources
from nodeagent.allocators import steps as allocator_steps
from nodeagent.allocators.dra import DraServed
from nodeagent.allocators.hiding.step import Healthy
from nodeagent.allocators.injection.runtime import ContainerdRuntime
from nodeagent.allocators.pinned import steps as pinned_plugin
from nodeagent.allocators.steps import Demands
from nodeagent.azure import aks, size_lookup
from nodeagent.config.schema import Config
from nodeagent.features.contract import Anchors, Feature, Part, Slot
from nodeagent.features.withdrawal import withdrawals
from nodeagent.health.fitness.step import HardwareFit
from nodeagent.health.nvml_watch import NvmlWatched
from nodeagent.health.xid_sources import NvmlEventsHeard
from nodeagent.nvidia import steps as nvidia_steps
from nodeagent.nvidia.container.cdi import CdiSpec
from nodeagent.nvidia.cuda import CudaStarts
from nodeagent.nvidia.decisions import Decisions, nvml_seconds_for
from nodeagent.nvidia.driver.choice import DriverChoice
from nodeagent.nvidia.driver.packages.dpkg_journal import DpkgJournalMerged
from nodeagent.nvidia.driver.packages.steps import next_kernel
from nodeagent.nvidia.driver.replacement import OldModuleOut
from nodeagent.nvidia.driver.steps import baked_driver_steps, driver_sources
from nodeagent.nvidia.handover import DaemonsOutlastAgent
from nodeagent.nvidia.host import HostStep
from nodeagent.nvidia.kernel.devices import DeviceNodes
from nodeagent.nvidia.pins import toolkit as pinned_toolkit
from nodeagent.plan import features
from nodeagent.system.packages.apt import Apt


@dataclass(frozen=True)
class Graph:
    steps: tuple[HostStep, ...]
    parts: dict[Feature, Part]  # A feature that is off has an empty part.
    demands: Demands


def watch_steps(config: Config, gpus: int) -> tuple[HostStep, ...]:
    """The steps that the daemon runs even with no plan."""
    health = Healthy(
        settings=config.health,
        cluster=config.kubelet,
        expected_gpus=config.expected_gpus,
        feature_warnings=features.WARNINGS,
    )
    return health, NvmlWatched(nvml_seconds=nvml_seconds_for(config, gpus), settings=config.health)


def _in_turn(steps: Sequence[HostStep], after: str) -> list[HostStep]:
    """The steps, each made to come after the one before it."""
    chain: list[HostStep] = []
    for step in steps:
        chain.append(replace(step, after=(chain[-1].id if chain else after,)))
    return chain


def _ends(steps: Sequence[HostStep]) -> tuple[str, ...]:
    """The ids of the steps that none of the others waits for."""
    awaited = {name for step in steps for name in step.after}
    return tuple(step.id for step in steps if step.id not in awaited)


def _in_slot(parts: Sequence[Part], slot: Slot) -> list[HostStep]:
    return [step for part in parts for step in part.steps.get(slot, ())]


def _installs(decisions: Decisions) -> list[HostStep]:
    steps = [
        *baked_driver_steps(decisions),
        *aks.cached_image_steps(decisions),
        *pinned_toolkit.first_install(decisions),
        *driver_sources(decisions, later=plugin_sources.wants_from_cache(decisions)),
    ]
    if decisions.is_swapping:
        steps.append(OldModuleOut(users=decisions.users))
    return steps


def _anchors(decisions: Decisions, installs: Sequence[HostStep]) -> Anchors:
    background = [CudaStarts.id]
    if decisions.plugin:
        background.append(plugin_sources.ALLOCATOR_PACKAGE)
    return Anchors(
        install=installs[-1].id,
        device_nodes=DeviceNodes.id,
        cuda=CudaStarts.id,
        dra_api=DraServed.id,
        background=tuple(background),
    )


def _demands(parts: Sequence[Part]) -> Demands:
    return Demands(
        pod_devices=tuple(device for part in parts for device in part.pod_devices),
        slice_strategy=next((part.slice_strategy for part in parts if part.slice_strategy), None),
        needs_cdi=any(part.needs_cdi for part in parts),
        needs_dra_api=any(part.needs_dra_api for part in parts),
        first=tuple(_in_slot(parts, Slot.BEFORE_ALLOCATOR)),
    )


def _up_to_cuda(decisions: Decisions, installs: Sequence[HostStep], parts: Sequence[Part]) -> list[HostStep]:
    first = [
        *size_lookup.size_steps(decisions.config, decisions.facts),
        *nvidia_steps.os_installer(decisions),
        *_in_slot(parts, Slot.FIRST),
    ]
    before_install = nvidia_steps.before_install(decisions, after=tuple(step.id for step in first))
    chain = [
        *installs,
        *nvidia_steps.driver_start(decisions),
        *_in_slot(parts, Slot.BEFORE_CUDA),
        nvidia_steps.cuda(decisions),
    ]
    return [*first, *before_install, *_in_turn(chain, after=before_install[-1].id)]


def _runtime(decisions: Decisions, demands: Demands) -> list[HostStep]:
    if not decisions.config.toolkit.enabled:
        return []
    return [
        # The specification has the daemons' sockets, and the numbers of nodes that cuInit may have made anew.
        CdiSpec(after=(CudaStarts.id,), nvml_seconds=decisions.nvml_seconds),
        # Every container starts through the default runtime, so it is changed only over a driver that works.
        ContainerdRuntime(after=(CudaStarts.id,), wishes=allocator_steps.wishes_of(decisions, demands)),
    ]


def _upkeep(decisions: Decisions, target: DriverChoice) -> list[HostStep]:
    """The steps that no milestone needs, and that only warn."""
    after_cuda = (CudaStarts.id,)
    steps: list[HostStep] = [NvmlEventsHeard(after=after_cuda, settings=decisions.config.health)]
    if target.source != "preinstalled":
        handover = DaemonsOutlastAgent(
            after=after_cuda,
            fabric_manager=decisions.has_fabric_manager,
            licence=target.flavor == "grid",
            plugins=features.PLUGINS,
        )
        steps.append(handover)
    if kernel := next_kernel(decisions, after=CudaStarts.id):
        steps.append(kernel)
    if isinstance(manager := decisions.optional_manager(), Apt):
        steps.append(DpkgJournalMerged(after=after_cuda, manager=manager))
    return steps


def build(decisions: Decisions, target: DriverChoice) -> Graph:
    """The graph for a node with GPUs. While a change of driver waits, `target` is the driver to come."""
    config = decisions.config
    installs = _installs(decisions)
    anchors = _anchors(decisions, installs)
    by_feature = {feature: feature.plan(decisions, anchors) or Part() for feature in features.FEATURES}
    parts = list(by_feature.values())
    demands = _demands(parts)

    # Up to the milestone `driver`. None of this may wait for kubelet, which the gate holds until then.
    driver = [
        *_up_to_cuda(decisions, installs, parts),
        *_runtime(decisions, demands),
        *_in_slot(parts, Slot.BEFORE_KUBELET),
    ]
    marker = aks.marker_steps(config)
    preparation = allocator_steps.preparation(
        decisions, demands, after_install=anchors.install, kubelet_waits_for=_ends([*driver, *marker])
    )
    awaits_size = size_lookup.asks_imds(config, decisions.facts) and not decisions.hardware.sku
    steps = [
        # Health is first, so that the status gives a fault as its error, and not one of its consequences.
        *watch_steps(config, decisions.hardware.usable),
        *driver,
        *_in_slot(parts, Slot.BESIDE_KUBELET),
        *marker,
        *preparation.steps,
        *_in_slot(parts, Slot.BESIDE_ALLOCATOR),
        *allocator_steps.serving(decisions, demands, after=preparation.allocator_waits_for),
        HardwareFit(after=_ends(driver), settings=config.health, awaits_size=awaits_size),
        *_in_slot(parts, Slot.BACKGROUND),
        *_upkeep(decisions, target),
        *nvidia_steps.loaded_options(decisions),
        *pinned_toolkit.upkeep(decisions),
        *pinned_plugin.upkeep(decisions),
    ]
    for feature, part in by_feature.items():
        steps += withdrawals(decisions, feature, part)
    return Graph(tuple(steps), by_feature, demands)
