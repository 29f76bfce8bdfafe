"""The kernel's side of the driver: nouveau, the modules and the device nodes."""

import re
from dataclasses import dataclass
from pathlib import Path

from nodeagent.engine.step import Drifted, Fine, Verdict
from nodeagent.errors import Cause, Failure, Severity
from nodeagent.host import devices, disk, files, inventory, jobs, kernel, programs, state, systemd
from nodeagent.steps import HARDWARE, Host, HostStep

GPU_RESET = "gpu-reset"
GRIDD = "nvidia-gridd.service"
_OPTIONS_FILE = Path("/etc/modprobe.d/nodeagent.conf")
_BLOCK_FILE = Path("/etc/modprobe.d/nodeagent-nouveau.conf")
_BOOT_FILE = Path("/etc/modules-load.d/nodeagent.conf")
_BLOCK = "# Written by nodeagent.\nblacklist nouveau\noptions nouveau modeset=0\n"
_REBUILDERS = (("update-initramfs", "-u", "-k", "all"), ("dracut", "--force"))


def _nouveau_gpus() -> list[str]:
    return [gpu.address for gpu in inventory.pci_gpus() if gpu.driver == "nouveau"]


@dataclass(frozen=True, kw_only=True)
class NouveauOut(HostStep):
    always_block: bool  # An adopted driver came with its own block, unless nouveau shows otherwise.
    rebuild: bool  # An immutable OS ships its initramfs, and has none to rebuild.
    cause = Cause.NOUVEAU_NOT_BLOCKED
    watches = (HARDWARE, str(_BLOCK_FILE))

    def check(self, host: Host) -> Verdict:
        if owned := _nouveau_gpus():
            return Drifted(f"nouveau owns {', '.join(owned)}")
        if state.owes("initramfs") or (self.always_block and files.read(_BLOCK_FILE) != _BLOCK):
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
        if not (owned := _nouveau_gpus()):
            if kernel.has_loaded("nouveau") and not kernel.has_loaded("nvidia"):
                kernel.unload("nouveau")  # It has no GPU now, so it is in nobody's way if it stays.
            return
        problem = f"nouveau owns {', '.join(owned)} and is blocked from the next boot on"
        # Unloading a nouveau that is in trouble has crashed kernels.
        if errors := [line for line in kernel.messages("nouveau") if re.search(r"\b(fault|timeout)", line)]:
            raise Failure(Cause.REBOOT_REQUIRED, f"{problem}; it is not safe to unload: {errors[-1]}")
        if not (result := kernel.unload("nouveau")).ok:
            raise Failure(Cause.REBOOT_REQUIRED, f"{problem}; it cannot be unloaded: {result.why}")


@dataclass(frozen=True, kw_only=True)
class ModulesLoaded(HostStep):
    modules: tuple[str, ...]
    at_boot: bool  # So that the driver's own units find it, also once the agent is removed.
    options: str = ""
    severity: Severity = "error"
    cause = Cause.DRIVER_LOAD_FAILED
    watches = (HARDWARE, str(_BOOT_FILE))

    def _boot_list(self) -> str:
        return "\n".join(("# Written by nodeagent.", *self.modules, ""))

    def check(self, host: Host) -> Verdict:
        if state.load().reboot_after == inventory.boot_id():
            raise Failure(
                Cause.REBOOT_REQUIRED, "the driver was replaced, and GPUs on NVSwitches need a reset"
            )
        if missing := [module for module in self.modules if not kernel.has_loaded(module)]:
            return Drifted(f"loading {', '.join(missing)}")
        if state.owes(GPU_RESET):
            return Drifted("resetting the GPUs, as NVSwitches need after a change of driver")
        if self.at_boot and files.read(_BOOT_FILE) != self._boot_list():
            return Drifted("the modules are not loaded at boot")
        return Fine(f"{', '.join(self.modules)} are loaded")

    def apply(self, host: Host) -> None:
        if self.options:
            files.write(_OPTIONS_FILE, f"# Written by nodeagent.\noptions nvidia {self.options}\n")
        for module in self.modules:
            if not kernel.has_loaded(module) and not (result := kernel.load(module)).ok:
                # Each try repeats its lines, and the reason comes first among them.
                newest = list(dict.fromkeys(reversed(kernel.messages("NVRM"))))[:8]
                said = " ".join(reversed(newest))[:600]
                raise Failure(
                    self.cause,
                    result.why + (f"; the kernel says: {said}" if said else ""),
                    severity=self.severity,
                )
        if state.owes(GPU_RESET):
            if not programs.run("nvidia-smi", "--gpu-reset", seconds=600).ok:
                state.update(reboot_after=inventory.boot_id())
            state.settle(GPU_RESET)
        if self.at_boot:
            files.write(_BOOT_FILE, self._boot_list())


@dataclass(frozen=True, kw_only=True)
class DeviceNodes(HostStep):
    cause = Cause.DEVICE_NODES_FAILED
    watches = (HARDWARE, "/dev/nvidiactl", "/dev/nvidia0", "/dev/nvidia-uvm", "/dev/char")

    def check(self, host: Host) -> Verdict:
        if "/dev/nvidiactl" not in (expected := devices.expected()):
            raise Failure(self.cause, "/proc/devices does not list the driver")
        if missing := [*devices.missing_nodes(), *devices.missing_links()]:
            return Drifted(f"{len(missing)} nodes and links are missing, {missing[0]} among them")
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
