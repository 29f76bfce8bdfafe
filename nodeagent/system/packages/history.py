"""The package transaction that last changed the driver, from apt's and dnf's own logs."""

import re
from pathlib import Path

from nodeagent.system import files

APT = "var/log/apt/history.log"
DNF = "var/log/dnf.rpm.log"
_DRIVER = r"(?:lib)?nvidia-(?!container|device-plugin)|(?:kmod|linux-modules)-nvidia|cuda-(?:open-)?[0-9]"


def parse_apt(text: str) -> str | None:
    """One line about the last change of a driver package in apt's history.log."""
    for entry in reversed(text.split("Start-Date: ")[1:]):
        if found := re.search(
            rf"^(Install|Upgrade|Downgrade|Reinstall|Remove|Purge): .*?\b((?:{_DRIVER}).{{0,200}}?\))",
            entry,
            re.M,
        ):
            action, package = found.groups()
            when = " ".join(entry.partition("\n")[0].split())
            return f"{_who_ran_apt(entry)} at {when}: {action.lower()} {package}"[:300]
    return None


def _who_ran_apt(entry: str) -> str:
    if "/var/lib/nodeagent/" in entry:
        program = "nodeagent"
    elif command := re.search(r"^Commandline: (\S+)", entry, re.M):
        program = command[1].rpartition("/")[2]
    else:
        program = "apt"
    user = re.search(r"^Requested-By: (\S+)", entry, re.M)
    return f"{program} for {user[1]}" if user else program


def parse_dnf(text: str) -> str | None:
    """One line about the last change of a driver package in dnf.rpm.log."""
    changes = re.findall(rf"^(\S+) \S+ (Installed|Upgrade|Downgrade|Erase): ((?:{_DRIVER})\S*)", text, re.M)
    if not changes:
        return None
    when, action, package = changes[-1]
    return f"dnf at {when}: {action.lower()} {package}"[:300]


def last_change(root: Path = files.ROOT) -> str | None:
    apt, dnf = (files.tail(files.inside(root, name), 1 << 20) or "" for name in (APT, DNF))
    return parse_apt(apt) or parse_dnf(dnf)
