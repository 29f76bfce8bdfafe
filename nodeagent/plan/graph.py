"""The steps that carry out the decisions, and their order."""

from nodeagent.config.schema import Config
from nodeagent.facts import Facts, branch_of
from nodeagent.host.apt import Patience
from nodeagent.plan import tables
from nodeagent.plan.choice import DriverChoice
from nodeagent.plan.hardware import Hardware, settled_without_imds
from nodeagent.steps import HostStep
from nodeagent.steps.allocator import DevicePluginServes, DraDriverServes, DraServed, GpusListed
from nodeagent.steps.cdi import CdiSpec
from nodeagent.steps.cuda import CudaStarts
from nodeagent.steps.exclusive import OneAllocator
from nodeagent.steps.fabric import FabricManagerOff, FabricTrained
from nodeagent.steps.kernel import DeviceNodes, ModulesLoaded, NouveauOut
from nodeagent.steps.kubelet import KubeletListens
from nodeagent.steps.machine import GpusPresent, SizeKnown
from nodeagent.steps.packages import AllocatorPackage, DriverPackages
from nodeagent.steps.persistence import PersistenceOn
from nodeagent.steps.plugins import DEVICE_PLUGIN, DRA_DRIVER
from nodeagent.steps.preinstalled import ProgramsPresent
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


def _patience(config: Config) -> Patience:
    return Patience(lock=config.timeouts.package_lock_seconds, job=config.timeouts.install_seconds)


def _needs(config: Config, allocator: str) -> Needs:
    return (
        "cdi" if allocator == "dra" or config.device_plugin.device_list_strategy == "cdi-cri" else "default"
    )


def _software(config: Config, facts: Facts, driver: DriverChoice, fabric: bool, after: str) -> HostStep:
    system = tables.system(facts)
    assert driver.module
    assert driver.version
    if not system.family or (driver.source == "preinstalled" and not driver.found):
        return ProgramsPresent(
            id="driver-packages",
            summary="preinstalled driver",
            after=(after,),
            version=driver.version,
            module=driver.module,
            programs=("nv-fabricmanager",) * fabric + ("nvidia-ctk",) * config.toolkit.enabled,
        )
    branch = branch_of(driver.version)
    rule = tables.packages(config, system.family, branch)
    *names, fabric_manager = (
        name.replace("{branch}", str(branch))
        for name in (getattr(rule, driver.module), *rule.userspace, rule.fabric_manager)
    )
    return DriverPackages(
        id="driver-packages",
        summary="driver packages" if driver.source == "packages" else "adopted driver",
        after=(after,),
        retry_seconds=config.timeouts.download_seconds,
        repository=tables.repository(config, facts, "nvidia"),
        patience=_patience(config),
        version=driver.version,
        driver=tuple(names) if driver.source == "packages" else (),
        fabric_manager=fabric_manager if fabric else None,
        toolkit=tables.DATA.toolkit if config.toolkit.enabled else None,
        may_replace=driver.may_replace,
        stopgap=driver.stopgap,
    )


def driver_steps(
    config: Config,
    facts: Facts,
    hardware: Hardware,
    driver: DriverChoice,
    fabric: bool,
    allocator: str,
    first: Steps,
) -> Steps:
    """Everything up to the `driver` milestone. None of it may wait for kubelet."""
    timeouts, ours = config.timeouts, driver.source == "packages"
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
        NouveauOut(id="nouveau", summary="nouveau kept out", after=("gpus",), always_block=ours),
        _software(config, facts, driver, fabric, "nouveau"),
        ModulesLoaded(
            id="kernel-modules",
            summary="kernel modules",
            after=("driver-packages",),
            modules=("nvidia", "nvidia_uvm") + ("nvidia_modeset",) * ours,
            at_boot=ours,
        ),
        DeviceNodes(id="device-nodes", summary="device nodes", after=("kernel-modules",)),
        PersistenceOn(
            id="persistence",
            summary="persistence mode",
            after=("device-nodes",),
            owns_unit=ours,
            nvml_seconds=nvml_seconds,
        ),
        FabricTrained(
            id="fabric",
            summary="NVLink fabric",
            after=("persistence",),
            patience=timeouts.fabric_seconds,
            nvml_seconds=nvml_seconds,
        )
        if fabric
        else FabricManagerOff(id="fabric", summary="fabric manager off", after=("persistence",)),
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
            needs=_needs(config, allocator),
        ),
    )


def allocator_steps(config: Config, facts: Facts, hardware: Hardware, allocator: str, driver: Steps) -> Steps:
    """From `driver` to `ready`."""
    plugin = {"device-plugin": DEVICE_PLUGIN, "dra": DRA_DRIVER}.get(allocator)
    inner = {name for step in driver for name in step.after}
    steps: list[HostStep] = []
    if plugin:
        steps.append(
            AllocatorPackage(
                id="allocator-package",
                summary=f"{plugin.title} package",
                after=("driver-packages",),
                milestone="ready",
                retry_seconds=config.timeouts.download_seconds,
                plugin=plugin,
                patience=_patience(config),
                repository=tables.repository(config, facts, "microsoft")
                if tables.system(facts).allocator_packages
                else None,
            )
        )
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
                needs=_needs(config, allocator),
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
