"""The steps that carry out the decisions, and their order."""

from collections.abc import Callable

from nodeagent.config.schema import Config
from nodeagent.facts import Facts
from nodeagent.plan.choice import DriverChoice
from nodeagent.plan.hardware import Hardware, settled_without_imds
from nodeagent.steps import HostStep
from nodeagent.steps.allocator import DevicePluginServes, DraDriverServes, DraServed, GpusListed
from nodeagent.steps.cdi import CdiSpec
from nodeagent.steps.cuda import CudaStarts
from nodeagent.steps.exclusive import OneAllocator
from nodeagent.steps.fabric import FabricManagerOff, FabricTrained
from nodeagent.steps.grid import Licensed
from nodeagent.steps.kernel import DeviceNodes, ModulesLoaded, NouveauOut
from nodeagent.steps.kubelet import KubeletListens
from nodeagent.steps.machine import GpusPresent, SizeKnown
from nodeagent.steps.persistence import PersistenceOn
from nodeagent.steps.plugins import DEVICE_PLUGIN, DRA_DRIVER, Plugin
from nodeagent.steps.runtime import ContainerdRuntime, InjectionFits, Needs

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


def _needs(config: Config, plugin: Plugin | None) -> Needs:
    return (
        "cdi" if plugin is DRA_DRIVER or config.device_plugin.device_list_strategy == "cdi-cri" else "default"
    )


def driver_steps(
    config: Config,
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
    # B200's switches are managed over InfiniBand. Without these, fabric manager finds none.
    infiniband = ("mlx5_ib", "ib_umad") * (fabric and kind.fabric_manager)
    # Without persistence, each GPU adds up to 3 s to every NVML start.
    nvml_seconds = timeouts.nvml_seconds or 20 + 5 * hardware.usable
    steps: Steps = (
        GpusPresent(
            id="gpus",
            summary="GPUs on the PCI bus",
            after=tuple(step.id for step in first),
            expected=hardware.expected,
            promised_by=hardware.promised_by,
            patience=timeouts.gpu_seconds,
        ),
        NouveauOut(
            id="nouveau",
            summary="nouveau kept out",
            after=("gpus",),
            always_block=ours,
            rebuild=not immutable,
        ),
        *installs,
        ModulesLoaded(
            id="kernel-modules",
            summary="kernel modules",
            after=(installs[-1].id,),
            modules=("nvidia", "nvidia_uvm") + ("nvidia_modeset",) * ours + infiniband,
            at_boot=ours and not immutable,
            options=kind.module_options * ours,
        ),
        DeviceNodes(id="device-nodes", summary="device nodes", after=("kernel-modules",)),
        PersistenceOn(
            id="persistence",
            summary="persistence mode",
            after=("device-nodes",),
            owns_unit=ours,
            nvml_seconds=nvml_seconds,
        ),
    )

    def then(kind: Callable[..., HostStep], id: str, summary: str, **fields: object) -> Steps:
        return (*steps, kind(id=id, summary=summary, after=(steps[-1].id,), **fields))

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
    steps += (
        CudaStarts(
            id="cuda",
            summary="CUDA",
            after=("fabric",),
            retry_seconds=timeouts.fabric_seconds,
            has_fabric=fabric,
            nvml_seconds=nvml_seconds,
        ),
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
            needs=_needs(config, plugin),
        ),
    )


def allocator_steps(
    config: Config, hardware: Hardware, plugin: Plugin | None, driver: Steps, installs: Steps
) -> Steps:
    """From `driver` to `ready`."""
    inner = {name for step in driver for name in step.after}
    steps = list(installs)
    steps.append(
        KubeletListens(
            id="kubelet",
            summary="kubelet",
            after=tuple(step.id for step in driver if step.id not in inner),
            milestone="ready",
            patience=config.timeouts.kubelet_seconds,
        )
    )
    if plugin:
        steps.append(
            InjectionFits(
                id="injection",
                summary="GPU injection",
                after=("kubelet",),
                milestone="ready",
                needs=_needs(config, plugin),
                managed=config.toolkit.enabled,
            )
        )
    if plugin is DRA_DRIVER:
        steps.append(
            DraServed(
                id="dra-api",
                summary="resource.k8s.io",
                after=("kubelet",),
                milestone="ready",
                kubelet=config.kubelet,
            )
        )
    # The old allocator goes only once all that the new one needs is there.
    before = tuple(step.id for step in steps)
    steps.append(
        OneAllocator(
            id="one-allocator", summary="no other allocator", after=before, milestone="ready", keep=plugin
        )
    )
    last: HostStep
    if plugin is DEVICE_PLUGIN:
        last = DevicePluginServes(
            id="device-plugin",
            summary="device plugin",
            after=("one-allocator",),
            milestone="ready",
            gpus=hardware.usable,
            patience=config.timeouts.allocator_seconds,
            strategy=config.device_plugin.device_list_strategy,
        )
    elif plugin is DRA_DRIVER:
        last = DraDriverServes(
            id="dra-driver",
            summary="DRA driver",
            after=("one-allocator",),
            milestone="ready",
            gpus=hardware.usable,
            patience=config.timeouts.allocator_seconds,
            kubelet=config.kubelet,
        )
    else:
        last = GpusListed(
            id="gpus-listed",
            summary="GPUs in kubelet",
            after=("one-allocator",),
            milestone="ready",
            gpus=hardware.usable,
        )
    return (*steps, last)
