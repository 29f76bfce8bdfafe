"""One emulated machine with no network device. Its writes are thrown away."""

import socket
import subprocess
import tempfile
import threading
from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tests.lab.api import CommandFailed, unwind_on_signals
from tests.lab.layers import LabError

from . import pci

BOOT_SECONDS = 600
# Hardening is slow under emulation. With fixed addresses, qemu translates a program once for all its runs.
UNHARDENED = "mitigations=off norandmaps init_on_alloc=0 cryptomgr.notests"
KERNEL_OPTIONS = f"root=/dev/vda rw console=ttyS0 loglevel=4 panic=-1 {UNHARDENED}"
MACHINE = """
    -machine q35,memory-backend=ram -object memory-backend-memfd,id=ram,size=2G -m 2G -accel tcg -cpu Nehalem
    -nodefaults -nic none -display none -no-reboot -serial stdio
    -device virtio-rng-pci -device virtio-serial-pci -device virtserialport,chardev=shell,name=lab
"""


class Vm:
    def __init__(self, shell: socket.socket, directory: Path) -> None:
        self._shell, self._directory = shell, directory

    def run(self, command: str, check: bool = True, timeout: float = 300) -> subprocess.CompletedProcess[str]:
        self._shell.settimeout(timeout)
        try:
            self._shell.sendall(b64encode(command.encode()) + b"\n")
            with self._shell.makefile("rb") as replies:
                status, *streams = replies.readline().split(b",")
            stdout, stderr = (b64decode(stream).decode(errors="replace") for stream in streams)
        except (OSError, ValueError):
            console = (self._directory / "console").read_text(errors="replace")[-4000:]
            raise LabError(f"the VM did not answer {command!r}. Its console ends:\n{console}") from None
        if check and int(status):
            raise CommandFailed(int(status), command, stdout, stderr)
        return subprocess.CompletedProcess(command, int(status), stdout, stderr)

    def out(self, command: str) -> str:
        return self.run(command).stdout.strip()

    def put(self, name: str, content: bytes) -> str:
        """Returns the path at which the VM can read this."""
        (self._directory / "shared" / name).write_bytes(content)
        return f"/mnt/{name}"


@contextmanager
def booted(disk: Path, gpus: int) -> Iterator[Vm]:
    unwind_on_signals()
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="nodeagent-vm-")))
        (directory / "shared").mkdir()
        ours, theirs = zip(*(socket.socketpair() for _ in range(1 + gpus)), strict=True)
        shell, *devices = descriptors = [stack.enter_context(end).fileno() for end in theirs]
        # The parent-death signal ends qemu even if this process is killed.
        command = ["setpriv", "--pdeathsig=KILL", "nice", "-n-15", "qemu-system-x86_64", *MACHINE.split()]
        command += ["-kernel", f"{disk}/kernel", "-initrd", f"{disk}/initramfs", "-append", KERNEL_OPTIONS]
        command += ["-drive", f"file={disk}/root.ext4,format=raw,if=virtio,snapshot=on"]
        command += ["-virtfs", f"local,path={directory}/shared,mount_tag=lab,security_model=none,readonly=on"]
        command += ["-chardev", f"socket,id=shell,fd={shell}"]
        for descriptor, link in zip(devices, ours[1:], strict=True):
            command += ["-device", f"x-pci-proxy-dev,id=gpu{descriptor},fd={descriptor}"]
            threading.Thread(target=pci.serve, args=(link, pci.h100()), daemon=True).start()
        with open(directory / "console", "wb") as console:
            qemu = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
                pass_fds=descriptors,
                start_new_session=True,
            )
        stack.callback(qemu.wait)
        stack.callback(qemu.kill)
        # The scheduler may share the cores by session, and each service of a busy guest is one.
        with suppress(OSError):
            Path(f"/proc/{qemu.pid}/autogroup").write_text("-15")
        for end in theirs:
            end.close()
        vm = Vm(stack.enter_context(ours[0]), directory)
        vm.run("udevadm settle", timeout=BOOT_SECONDS)
        yield vm
