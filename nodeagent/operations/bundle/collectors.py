"""What goes into a bundle. Files are taken by name and never by directory, so nothing gets in by accident."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path

import msgspec

from nodeagent.azure import size_lookup
from nodeagent.config.schema import Config
from nodeagent.health import ledger
from nodeagent.model import paths
from nodeagent.model.errors import Cause, Failure, printable
from nodeagent.nvidia.driver import driverfiles
from nodeagent.operations.bundle.secrets import scrub
from nodeagent.system import files, identity, kernel_log, pci_bus, programs
from nodeagent.system.packages import history

Entries = dict[str, str | Path]  # A Path is the target of a link.
KERNEL_LOG = "var/log/kern.log"
_MOST_BYTES = 4 << 20
_FACTS = """
    etc/os-release proc/devices proc/sys/kernel/osrelease proc/sys/kernel/arch proc/sys/kernel/random/boot_id
    proc/driver/nvidia/version proc/driver/nvidia/params proc/driver/nvidia/gpus/*/information
    sys/module/n[vo][iu]*/version sys/module/n[vo][iu]*/initstate sys/module/n[vo][iu]*/refcnt
    sys/class/dmi/id/chassis_asset_tag sys/class/dmi/id/product_name sys/class/dmi/id/sys_vendor
    sys/firmware/efi/efivars/SecureBoot-* etc/modprobe.d/nodeagent*.conf etc/modules-load.d/nodeagent.conf
"""
_LOGS = ("var/log/fabricmanager.log", "var/log/nvidia-installer.log", history.DNF)
_UNITS = ("nodeagent*", "nvidia-*", "dra-driver-nvidia-*")


def _matching(globs: list[str]) -> dict[str, str]:
    found = {str(path)[1:]: files.tail(path, _MOST_BYTES) for glob in globs for path in files.ROOT.glob(glob)}
    return {name: text for name, text in found.items() if text is not None}


def _machine() -> Entries:
    entries: Entries = {**_matching(_FACTS.split())}
    gpus, switches = pci_bus.nvidia_devices()
    entries["sys/bus/pci/devices/.keep"] = ""
    for device in (*(gpus or ()), *switches):
        place = f"sys/bus/pci/devices/{device.address}"
        entries |= _matching(
            [f"{place}/{name}" for name in ("vendor", "device", "class", "subsystem_device", "resource")]
        )
        entries |= {f"{place}/driver": Path(f"../../drivers/{device.driver}")} if device.driver else {}
    if library := driverfiles.library():
        entries |= {f"usr/lib/{library.name}": "", "usr/lib/libnvidia-ml.so.1": Path(library.name)}
    return entries


def _without_passwords(value: object) -> object:
    if isinstance(value, dict):
        return {
            key: _without_passwords(item)
            for key, item in value.items()
            if key not in ("username", "clientId")
        }
    if isinstance(value, list | tuple):
        return list(map(_without_passwords, value))
    return printable(value) if isinstance(value, str) else value


def _known_secrets(config: Config) -> set[str]:
    """The values of tags, and the passwords of registries and proxies."""
    known = set(size_lookup.tags().values())
    known |= {
        (files.read(each.password_file) or "").strip()
        for each in config.sources.registries
        if each.password_file
    }
    places = [
        files.read("/etc/environment") or "",
        *os.environ.values(),
        msgspec.json.encode(config).decode(),
    ]
    return known | {found for text in places for found in re.findall(r"://[^/\s:@]*:([^/\s@]+)@", text)}


def collectors(
    config: Config, seconds: float
) -> tuple[dict[str, Callable[[], Entries]], Callable[[str], str]]:
    """And the function that cleans free text."""
    known = _known_secrets(config)

    def clean(text: str) -> str:
        return scrub(text, known)

    def output(name: str, *command: str) -> Callable[[], Entries]:
        def collect() -> Entries:
            if not (result := programs.run(*command, seconds=seconds)).output and not result.ok:
                raise Failure(Cause.FILE_ACCESS_FAILED, result.why)
            return {f"reports/{name}.txt": clean(result.output[-_MOST_BYTES:])}

        return collect

    def kernel() -> Entries:
        # Other lines tell of the command line, the network and the users.
        about = re.compile(
            r"NVRM|Xid|nvidia|nouveau|nova|gdrdrv|nv-caps|AER:|is rejected|loading is restricted"
        )
        counts: dict[str, int] = {}
        lines: dict[str, list[str]] = {KERNEL_LOG: []}
        cleared = ledger.load().cleared_in(identity.boot_id())
        for position, text in kernel_log.records():
            if about.search(text) and "command line" not in text.lower():
                name = KERNEL_LOG if position > cleared else "reports/kernel-before-clear-faults.txt"
                kind = name + text[:45]
                counts[kind] = counts.get(kind, 0) + 1  # A flood must not push the rest out.
                if counts[kind] <= 100:
                    lines.setdefault(name, []).append(text)
        return {name: clean("\n".join(each)[-_MOST_BYTES:]) for name, each in lines.items()}

    def logs() -> Entries:
        own = [str(path)[1:] for path in (paths.STATE, paths.PAUSE)]
        texts = _matching([*_LOGS, history.APT, f"etc/systemd/system/*.d/{paths.DROP_IN}"])
        command = r"^(Commandline: \S+).*?(/var/lib/nodeagent/|$).*"
        cleaned = {name: clean(re.sub(command, r"\1 \2", text, flags=re.M)) for name, text in texts.items()}
        return {**_matching(own), **cleaned}

    def configuration() -> Entries:
        return {str(paths.CONFIG)[1:]: json.dumps(_without_passwords(msgspec.to_builtins(config)), indent=2)}

    units = [f"--unit={pattern}" for pattern in _UNITS]
    lister = ["dpkg-query", "-W"] if programs.find("apt-get") else ["rpm", "-qa"]
    return {
        "machine": _machine,
        "configuration": configuration,
        "kernel-log": kernel,
        "logs": logs,
        "journal": output("journal", "journalctl", "-q", "--no-pager", "-oshort-iso", "-n20000", *units),
        "nvidia-smi": output("nvidia-smi", "nvidia-smi", "-q"),
        "packages": output(
            "packages", *lister, "*nvidia*", "*cuda*", "*container*", "*dkms*", "linux-image*"
        ),
    }, clean
