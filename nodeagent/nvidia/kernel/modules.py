"""The kernel's side of the driver: nouveau, the modules and the device nodes."""

import re
from dataclasses import dataclass
from pathlib import Path

from nodeagent.allocators import lookout
from nodeagent.engine.step import Drifted, Fine, Verdict, held
from nodeagent.model.errors import Cause, Failure, Severity
from nodeagent.nvidia.container import podfiles
from nodeagent.nvidia.host import HARDWARE, Host, HostStep
from nodeagent.nvidia.kernel import devices, first_cause, modprobe_rules
from nodeagent.nvidia.nvml import gpu_reset
from nodeagent.plan import inventory
from nodeagent.system import disk, files, kernel, programs
from nodeagent.system.stored import records, state
from nodeagent.system.units import jobs, systemd

GPU_RESET = "gpu-reset"
GRIDD = "nvidia-gridd.service"
_OPTIONS_FILE = Path("/etc/modprobe.d/nodeagent.conf")
_BLOCK_FILE = Path("/etc/modprobe.d/nodeagent-nouveau.conf")
_BOOT_FILE = Path("/etc/modules-load.d/nodeagent.conf")
_BLOCK_OF_NOUVEAU = "# Written by nodeagent.\nblacklist nouveau\noptions nouveau modeset=0\n"
_BLOCK = _BLOCK_OF_NOUVEAU + "blacklist nova\nblacklist nova_core\n"
_REBUILDERS = (("update-initramfs", "-u", "-k", "all"), ("dracut", "--force"))
# Each driver's modules, in the order in which they unload.
_RIVAL_MODULES = {"nouveau": ("nouveau",), "nova_core": ("nova", "nova_core")}


def _unload(rival: str) -> str | None:
    """Returns why it stays."""
    # Unloading a nouveau that is in trouble has crashed kernels.
    if errors := [line for line in kernel.messages(rival) if re.search(r"\b(fault|timeout)", line)]:
        return f"it is not safe to unload: {errors[-1]}"
    for module in _RIVAL_MODULES[rival]:
        if kernel.has_loaded(module) and not (result := kernel.unload(module)).ok:
            return f"it cannot be unloaded: {result.why}"
    return None


@dataclass(frozen=True, kw_only=True)
class NouveauOut(HostStep):
    """Keeps the kernel's own drivers, nouveau and nova_core, away from the GPUs."""

    always_block: bool  # An adopted driver came with its own block, unless nouveau shows otherwise.
    rebuild: bool  # An immutable OS ships its initramfs, and has none to rebuild.
    ignored: frozenset[str] = frozenset()
    cause = Cause.NOUVEAU_NOT_BLOCKED
    watches = (HARDWARE, str(_BLOCK_FILE))

    def _owned(self) -> dict[str, str]:
        """For each of those drivers that has GPUs which the agent wants, that in words."""
        addresses: dict[str, list[str]] = {}
        for gpu in inventory.pci_gpus():
            if gpu.rival and gpu.address not in self.ignored:
                addresses.setdefault(gpu.rival, []).append(gpu.address)
        return {rival: f"{rival} owns {', '.join(each)}" for rival, each in addresses.items()}

    def check(self, host: Host) -> Verdict:
        if owned := self._owned():
            return Drifted("; ".join(owned.values()))
        # An earlier release's block stays until nova_core takes a GPU, to spare a working node the rebuild.
        blocked = files.read(_BLOCK_FILE) in (_BLOCK, _BLOCK_OF_NOUVEAU)
        if state.owes("initramfs") or (self.always_block and not blocked):
            return Drifted("blocking nouveau, in the initramfs too")
        return Fine("nouveau owns no GPU")

    def apply(self, host: Host) -> None:
        if files.read(_BLOCK_FILE) != _BLOCK:
            state.owe("initramfs")
            files.write(_BLOCK_FILE, _BLOCK)
        if state.owes("initramfs"):
            command = next((c for c in _REBUILDERS if self.rebuild and programs.find(c[0])), None)
            if command:
                disk.require({"/boot": 50})
            if command and not (result := jobs.run("nodeagent-initramfs.service", [command], 900)).ok:
                raise Failure(self.cause, f"{command[0]} failed: {result.why}")
            state.settle("initramfs")
        for rival, owns in self._owned().items():
            if why := _unload(rival):
                raise Failure(Cause.REBOOT_REQUIRED, f"{owns} and is blocked from the next boot on; {why}")
        in_use = {gpu.rival for gpu in inventory.pci_gpus()}
        for rival in _RIVAL_MODULES.keys() - in_use:
            if kernel.has_loaded(rival) and not kernel.has_loaded("nvidia"):
                _unload(rival)  # It has no GPU now, so it is in nobody's way if it stays.


@dataclass(frozen=True, kw_only=True)
class ModuleOptions(HostStep):
    """Written before the install, because a udev rule or a path unit may load the module as it arrives."""

    options: str
    cause = Cause.FILE_ACCESS_FAILED
    watches = (str(_OPTIONS_FILE),)

    def _text(self) -> str:
        return f"# Written by nodeagent.\noptions nvidia {self.options}\n"

    def check(self, host: Host) -> Verdict:
        if files.read(_OPTIONS_FILE) != self._text():
            return Drifted(f"{_OPTIONS_FILE} lacks {self.options}")
        return Fine(self.options)

    def apply(self, host: Host) -> None:
        files.write(_OPTIONS_FILE, self._text())


def refuse_lost_libraries() -> None:
    """Only reported, because the scripts of a driver's package are not safe to run under pods."""
    if lost := podfiles.lost_libraries():
        raise Failure(
            Cause.DRIVER_FILES_MISSING, f"{', '.join(lost)} is missing, so no new pod can use a GPU"
        )


def _replacement() -> str:
    upgrade = records.upgrade()
    if upgrade and upgrade.phase == "undoing":
        return f"{upgrade.failure}; driver {upgrade.now.driver} was put back"
    return "the driver was replaced"


def _option_warning(option: str) -> Failure:
    """A warning, since only a reload would set the option and the GPUs may be at work."""
    why = f"nvidia was loaded without {option}"
    for line in modprobe_rules.about("nvidia"):
        names = [word.partition("=")[0] for word in line.words[2:] if word != option]
        if line.words[0] == "options" and option.partition("=")[0] in names:
            why += f"; {line}"
    return Failure(Cause.MODULE_OPTION_UNSET, why, severity="warning")


@dataclass(frozen=True, kw_only=True)
class ModulesLoaded(HostStep):
    modules: tuple[str, ...]
    at_boot: bool  # So that the driver's own units find it, also once the agent is removed.
    options: str = ""  # Those that the loaded nvidia module should show.
    severity: Severity = "error"
    cause = Cause.DRIVER_LOAD_FAILED
    watches = (HARDWARE, str(_BOOT_FILE), lookout.POD_FILES)

    def _boot_list(self) -> str:
        return "\n".join(("# Written by nodeagent.", *self.modules, ""))

    def check(self, host: Host) -> Verdict:
        gpu_reset.await_end()
        if state.load().reboot_after == inventory.boot_id():
            raise Failure(Cause.REBOOT_REQUIRED, f"{_replacement()}, and GPUs on NVSwitches need a reset")
        if missing := [module for module in self.modules if not kernel.has_loaded(module)]:
            return Drifted(f"loading {', '.join(missing)}")
        if "nvidia" in self.modules:
            refuse_lost_libraries()
        if state.owes(GPU_RESET):
            return Drifted("resetting the GPUs, as NVSwitches need after a change of driver")
        if self.at_boot and files.read(_BOOT_FILE) != self._boot_list():
            return Drifted("the modules are not loaded at boot")
        if unset := modprobe_rules.unset_options(self.options):
            return held(_option_warning(unset[0]), poll=300)
        return Fine(f"{', '.join(self.modules)} are loaded")

    def _load(self, host: Host, module: str) -> None:
        host.kernel_log.seen()
        position = host.kernel_log.position
        result = kernel.load(module)
        # An `install` line can make modprobe succeed and load nothing.
        if not (result.ok and kernel.has_loaded(module)):
            failure = first_cause.of_load(module, result.why, position, host.nvml.ignored)
            failure.severity = self.severity
            raise failure

    def apply(self, host: Host) -> None:
        for module in self.modules:
            if not kernel.has_loaded(module):
                self._load(host, module)
        if state.owes(GPU_RESET):
            if not gpu_reset.reset_all(host.nvml).ok:
                state.update(reboot_after=inventory.boot_id())
            state.settle(GPU_RESET)
        if self.at_boot:
            files.write(_BOOT_FILE, self._boot_list())


@dataclass(frozen=True, kw_only=True)
class DeviceNodes(HostStep):
    cause = Cause.DEVICE_NODES_FAILED
    watches = (HARDWARE, "/dev/nvidiactl", "/dev/nvidia0", "/dev/nvidia-uvm", "/dev/char", lookout.POD_FILES)

    def check(self, host: Host) -> Verdict:
        if "/dev/nvidiactl" not in (expected := devices.expected()):
            raise Failure(self.cause, "/proc/devices does not list the driver")
        if missing := [*devices.missing_nodes(), *devices.missing_links()]:
            why = f"{len(missing)} nodes and links are missing, {missing[0]} among them"
            return Drifted(why, repair=not devices.only_migs_are_missing())
        return Fine(f"{len(expected)} nodes, each with its /dev/char link")

    def apply(self, host: Host) -> None:
        try:
            if devices.missing_nodes():
                if systemd.unit(GRIDD).running:
                    state.owe(GRIDD)  # It looks for the nodes only as it starts.
                devices.make_nodes()
            devices.make_links()
        except OSError as error:
            raise Failure(self.cause, str(error)) from error
