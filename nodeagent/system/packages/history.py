"""The package transaction that last changed the driver, from apt's and dnf's own logs."""

import re
from pathlib import Path

from nodeagent.system import files

APT, DNF = "var/log/apt/history.log", "var/log/dnf.rpm.log"
_DRIVER = r"(?:lib)?nvidia-(?!container|device-plugin)|(?:kmod|linux-modules)-nvidia|cuda-(?:open-)?[0-9]"


def parse_apt(text: str) -> str | None:
    for entry in reversed(text.split("Start-Date: ")[1:]):
        if found := re.search(
            rf"^(Install|Upgrade|Downgrade|Reinstall|Remove|Purge): .*?\b((?:{_DRIVER}).{{0,200}}?\))",
            entry,
            re.M,
        ):
            command = re.search(r"^Commandline: (\S+)", entry, re.M)
            who = command[1].rpartition("/")[2] if command else "apt"
            who = "nodeagent" if "/var/lib/nodeagent/" in entry else who
            user = re.search(r"^Requested-By: (\S+)", entry, re.M)
            when = " ".join(entry.partition("\n")[0].split())
            return f"{who}{f' for {user[1]}' if user else ''} at {when}: {found[1].lower()} {found[2]}"[:300]
    return None


def parse_dnf(text: str) -> str | None:
    changes = re.findall(rf"^(\S+) \S+ (Installed|Upgrade|Downgrade|Erase): ((?:{_DRIVER})\S*)", text, re.M)
    return f"dnf at {changes[-1][0]}: {changes[-1][1].lower()} {changes[-1][2]}"[:300] if changes else None


def last_change(root: Path = files.ROOT) -> str | None:
    apt, dnf = (files.tail(files.inside(root, name), 1 << 20) or "" for name in (APT, DNF))
    return parse_apt(apt) or parse_dnf(dnf)
