"""The steps that carry out the decisions, and their order."""

from collections.abc import Callable
from typing import Any

from nodeagent.allocators import switch
from nodeagent.allocators.device_plugin import DevicePluginServes
from nodeagent.allocators.dra import DraDriverServes, DraServed
from nodeagent.allocators.exclusive import OneAllocator
from nodeagent.allocators.flex_machine import IMEX_VARIABLE, MachineFits
from nodeagent.allocators.foreign import GpusListed
from nodeagent.allocators.injection.canary import CanarySeesGpu
from nodeagent.allocators.injection.fit import InjectionFits
from nodeagent.allocators.injection.isolation import GpusIsolated
from nodeagent.allocators.injection.runtime import ContainerdRuntime
from nodeagent.allocators.injection.strategy import Wishes
from nodeagent.allocators.kubelet_ready import KubeletListens
from nodeagent.azure.size_lookup import SizeKnown, settled_without_imds
from nodeagent.config.schema import Config, Mig
from nodeagent.features.dcgm.services import DCGM, EXPORTER
from nodeagent.features.gpudirect.drivers import GDRCOPY, GDS, RDMA, ExtraDrivers
from nodeagent.features.imex.channel import ChannelMade
from nodeagent.features.imex.compute_domains import ComputeDomainsServe
from nodeagent.features.imex.host_daemon import IMEX, HostImexMasked, HostImexRuns
from nodeagent.features.mig.partition import MigLayout
from nodeagent.features.withdrawal import Withdrawn
from nodeagent.kube.plugins import COMPUTE_DOMAINS, DEVICE_PLUGIN, DRA_DRIVER, Plugin
from nodeagent.model.facts import Facts
from nodeagent.nvidia.container.cdi import CdiSpec
from nodeagent.nvidia.cuda import CudaStarts
from nodeagent.nvidia.driver.choice import DriverChoice
from nodeagent.nvidia.driver.software import Software
from nodeagent.nvidia.fabric import FabricManagerOff, FabricTrained
from nodeagent.nvidia.hardware import Hardware
from nodeagent.nvidia.host import HostStep
from nodeagent.nvidia.kernel.devices import DeviceNodes
from nodeagent.nvidia.kernel.modules import ModuleOptions, ModulesLoaded
from nodeagent.nvidia.kernel.nouveau import NouveauOut
from nodeagent.nvidia.licence import Licensed
from nodeagent.nvidia.persistence import PersistenceOn
from nodeagent.nvidia.presence import GpusPresent
from nodeagent.system.device_nodes import IMEX_CHANNEL

Steps = tuple[HostStep, ...]
_SETTLED_IMDS_SECONDS = 3


def size_step(config: Config, facts: Facts) -> HostStep:
    optional = settled_without_imds(config, facts)
    return SizeKnown(
        id="vm-size",
        summary="VM size",
        endpoint=config.imds.endpoint,
        optional=optional,
        retry_seconds=_SETTLED_IMDS_SECONDS if optional else config.timeouts.imds_seconds,
    )


def wishes_of(config: Config, plugin: Plugin | None) -> Wishes:
    return Wishes(
        plugin=plugin,
        strategy=config.device_plugin.device_list_strategy,
        may_edit=config.toolkit.enabled,
        needs_cdi=config.dra_driver.compute_domains.enabled,
        runtime_class=config.toolkit.runtime_class,
    )


def nvml_seconds_for(config: Config, gpus: int) -> int:
    """Without persistence, each GPU adds up to 3 s to every NVML start."""
    return config.timeouts.nvml_seconds or 20 + 5 * gpus


def _nvml_seconds(config: Config, hardware: Hardware) -> int:
    return nvml_seconds_for(config, hardware.usable)


def driver_steps(
    config: Config,
    facts: Facts,
    hardware: Hardware,
    driver: DriverChoice,
    fabric: bool,
    plugin: Plugin | None,
    first: Steps,
    installs: Steps,
) -> Steps:
    """Everything up to the `driver` milestone. None of it may wait for kubelet."""
    timeouts, ours = config.timeouts, driver.source != "preinstalled"
    immutable, kind = driver.source == "sysext", hardware.kinds[0]
    to_load = ["nvidia", "nvidia_uvm"]
    if ours:
        to_load.append("nvidia_modeset")
    if fabric and kind.fabric_manager:
        # B200's switches are managed over InfiniBand. Without these, fabric manager finds none.
        to_load += ["mlx5_ib", "ib_umad"]
    nvml_seconds = _nvml_seconds(config, hardware)
    options = kind.module_options if ours else ""
    before_install: Steps = ()
    if options:
        before_install = (
            ModuleOptions(id="driver-options", summary="module options", after=("gpus",), options=options),
        )
    steps: Steps = (
        GpusPresent(
            id="gpus",
            summary="GPUs on the PCI bus",
            after=tuple(step.id for step in first),
            expected=hardware.expected,
            promised_by=hardware.promised_by,
            patience=timeouts.gpu_seconds,
        ),
        *before_install,
        NouveauOut(
            id="nouveau",
            summary="nouveau kept out",
            after=("gpus", *(step.id for step in before_install)),
            ignored=hardware.ignored,
            always_block=ours,
            rebuild=not immutable,
        ),
        *installs,
        ModulesLoaded(
            id="kernel-modules",
            summary="kernel modules",
            after=(installs[-1].id,),
            modules=tuple(to_load),
            at_boot=ours and not immutable,
            options=options,
        ),
    )

    def then(kind: Callable[..., HostStep], id: str, summary: str, **fields: object) -> Steps:
        return (*steps, kind(id=id, summary=summary, after=(steps[-1].id,), **fields))

    if config.kubelet.flex_node:
        # Its preflight asks for these. CUDA does not, so a driver that lacks them still serves.
        modules = ("nvidia_modeset", "nvidia_drm")
        steps = then(
            ModulesLoaded,
            "flex-modules",
            "Flex Node's modules",
            modules=modules,
            at_boot=False,
            severity="warning",
        )
    steps = then(DeviceNodes, "device-nodes", "device nodes")
    steps = then(PersistenceOn, "persistence", "persistence mode", owns_unit=ours, nvml_seconds=nvml_seconds)
    if driver.flavor == "grid":
        steps = then(
            Licensed, "licence", "GRID licence", patience=timeouts.licence_seconds, nvml_seconds=nvml_seconds
        )
    if not fabric:
        steps = then(
            FabricManagerOff, "fabric-off" if kind.external_fabric else "fabric", "fabric manager off"
        )
    if fabric or kind.external_fabric:
        patience = timeouts.fabric_seconds
        steps = then(
            FabricTrained,
            "fabric",
            "NVLink fabric",
            managed=fabric,
            patience=patience,
            nvml_seconds=nvml_seconds,
        )
    if config.mig.has_layout or facts.mig_by_agent:
        steps = then(
            MigLayout,
            "mig",
            "MIG layout",
            mig=config.mig,
            reboot=config.reboot,
            on_aks=config.aks.enabled,
            kubelet=config.kubelet,
            nvml_seconds=nvml_seconds,
        )
    steps = then(
        CudaStarts,
        "cuda",
        "CUDA",
        retry_seconds=timeouts.fabric_seconds,
        has_fabric=fabric,
        nvml_seconds=nvml_seconds,
    )
    if not config.toolkit.enabled:
        return steps
    return (
        *steps,
        # It records the daemons' sockets, and the numbers of nodes that cuInit may have made anew.
        CdiSpec(id="cdi", summary="CDI specification", after=("cuda",), nvml_seconds=nvml_seconds),
        # Every container starts through the default runtime, so it is changed only over a driver that works.
        ContainerdRuntime(
            id="containerd",
            summary="containerd runtime",
            after=("cuda",),
            wishes=wishes_of(config, plugin),
        ),
    )


def extra_steps(config: Config, software: Software, installed: str) -> Steps:
    """Before kubelet, because AKS Flex Node's machine gets only the device nodes that exist as it starts."""
    features = {GDRCOPY: config.gdrcopy, GDS: config.gds, RDMA: config.driver.rdma}
    enabled = tuple(extra for extra, feature in features.items() if feature.enabled)
    steps = software.extra_steps(installed)
    after = ("device-nodes", *(step.id for step in steps))
    return (*steps, ExtraDrivers(id="extra-drivers", summary="extra drivers", after=after, enabled=enabled))


def imex_steps(config: Config, software: Software, installed: str) -> Steps:
    if config.imex.enabled:
        channel = ChannelMade(id="imex-channel", summary="IMEX channel", after=("device-nodes",))
        after = ("imex-package", "imex-channel", "cuda")
        runs = HostImexRuns(id="imex", summary="IMEX", after=after, nodes=config.imex.nodes)
        return channel, software.imex_step(installed), runs
    if config.dra_driver.compute_domains.enabled:
        masked = HostImexMasked(id="imex", summary="IMEX", after=("imex-package",))
        return software.imex_step(installed), masked
    return ()


def withdrawals(config: Config, facts: Facts) -> Steps:
    domains = config.dra_driver.compute_domains.enabled
    wanted = {
        EXPORTER.unit: config.dcgm.enabled,
        DCGM.unit: config.dcgm.enabled,
        IMEX: domains or config.imex.enabled,
        COMPUTE_DOMAINS.unit: domains,
    }
    return tuple(
        Withdrawn(
            id=f"{unit.removesuffix('.service')}-off",
            summary="no longer wanted",
            milestone="none",
            unit=unit,
            kubelet=config.kubelet,
        )
        for unit, on in wanted.items()
        if unit in facts.units_by_agent and not on
    )


def _variables(config: Config) -> tuple[str, ...]:
    """Those by which the device plugin gives pods the extra devices."""
    features = {"GDRCOPY_ENABLED=true": config.gdrcopy, "GDS_ENABLED=true": config.gds}
    chosen = [variable for variable, feature in features.items() if feature.enabled]
    if config.imex.enabled:
        chosen.append(IMEX_VARIABLE)
    return tuple(chosen)


def _extra_nodes(config: Config) -> tuple[str, ...]:
    """The device nodes that the device plugin is to give pods with every GPU."""
    features = {
        "/dev/gdrdrv": config.gdrcopy.enabled,
        "/dev/nvidia-fs0": config.gds.enabled,
        # Flex Node's machine gets the channel only at its next start, and its own step says so.
        IMEX_CHANNEL: config.imex.enabled and not config.kubelet.flex_node,
    }
    return tuple(node for node, enabled in features.items() if enabled)


def kubernetes_steps(
    config: Config, facts: Facts, hardware: Hardware, plugin: Plugin | None, driver: Steps, software: Software
) -> Steps:
    """From `driver` to `ready`."""
    timeouts, domains, steps = config.timeouts, config.dra_driver.compute_domains, list[HostStep]()
    installed = next(step for step in driver if step.id == "kernel-modules").after[0]
    counting: dict[str, Any] = {
        "gpus": hardware.usable,
        "nvml_seconds": _nvml_seconds(config, hardware),
        "kubelet": config.kubelet,
    }
    serving = counting | {"patience": timeouts.allocator_seconds, "health": config.health}

    def add(kind: Callable[..., HostStep], id: str, summary: str, *after: str, **fields: object) -> str:
        steps.append(kind(id=id, summary=summary, after=after, milestone="ready", **fields))
        return id

    steps += [
        switch.needed(each, plugin, facts.last_allocator) for each in software.allocator_steps(installed)
    ]
    before = [step.id for step in steps]
    # IMEX is no reason to withhold the GPUs.
    inner = {"imex", "imex-package", *(name for step in driver if step.id != "imex" for name in step.after)}
    leaves = [step.id for step in driver if step.id not in inner]
    flex = config.kubelet.flex_node
    kubelet = add(
        KubeletListens, "kubelet", "kubelet", *leaves, patience=timeouts.kubelet_seconds, in_machine=flex
    )
    if flex:
        imex = config.imex.enabled and plugin is DEVICE_PLUGIN
        kubelet = add(MachineFits, "machine", "Flex Node's machine", kubelet, imex=imex)
    before.append(kubelet)
    wishes = wishes_of(config, plugin)
    if plugin:
        before.append(add(InjectionFits, "injection", "GPU injection", kubelet, wishes=wishes))
    publishes = domains.enabled and not flex
    if plugin is DRA_DRIVER or publishes:
        add(DraServed, "dra-api", "resource.k8s.io", kubelet, kubelet=config.kubelet)
        if plugin is DRA_DRIVER:
            steps[-1] = switch.needed(steps[-1], plugin, facts.last_allocator)
            before.append("dra-api")
    if publishes:
        steps.append(software.image_step("compute-domains-image", COMPUTE_DOMAINS, installed))
        after = ("compute-domains-image", "imex", "dra-api")
        add(ComputeDomainsServe, "compute-domains", "compute domains", *after, options=domains, **serving)
    # The old allocator goes only once all that the new one needs is there.
    alone = add(
        OneAllocator, "one-allocator", "no other allocator", *before, keep=plugin, kubelet=config.kubelet
    )
    if plugin is DEVICE_PLUGIN:
        mig = config.mig if config.mig != Mig() or facts.mig_by_agent else None
        own = {"options": config.device_plugin, "mig": mig, "variables": _variables(config), "wishes": wishes}
        allocator = add(DevicePluginServes, "device-plugin", "device plugin", alone, **own, **serving)
    elif plugin is DRA_DRIVER:
        allocator = add(DraDriverServes, "dra-driver", "DRA driver", alone, **serving)
    else:
        add(
            GpusListed,
            "gpus-listed",
            "GPUs in kubelet",
            alone,
            wishes=wishes,
            health=config.health,
            **counting,
        )
        allocator = alone  # `start` does not wait for somebody else's plugin, so the canary must not either.
    canary = CanarySeesGpu(
        id="canary",
        summary="test container",
        after=(allocator,),
        milestone="ready",
        wishes=wishes,
        extra_nodes=_extra_nodes(config) if plugin is DEVICE_PLUGIN else (),
        nvml_seconds=_nvml_seconds(config, hardware),
    )
    isolation = GpusIsolated(
        id="isolation", summary="GPU isolation", after=(canary.id,), milestone="ready", wishes=wishes
    )
    steps += [canary, isolation]
    return tuple(steps)
