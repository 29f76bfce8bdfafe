"""The host's proxy, wherever it keeps the setting."""

import os
import re

from nodeagent.system import files, programs

VARIABLES = ("http_proxy", "https_proxy", "no_proxy")


def adopt_environment_file() -> None:
    """Copy the proxy variables of /etc/environment into this process, unless they are set already.

    systemd does not give a service that file, where hosts commonly keep their proxy.
    """
    pattern = rf"^(?:export +)?({'|'.join(VARIABLES)})=[\"']?([^\s\"']*)"
    for name, value in re.findall(pattern, files.read("/etc/environment") or "", re.M | re.I):
        if not os.getenv(name.upper()):
            os.environ.setdefault(name.lower(), value)


def configured(url: str) -> dict[str, str]:
    """The package manager's proxy, for an address about which the environment says nothing."""
    from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

    scheme = url.partition(":")[0]
    host = re.sub(r"^\w+://([^/]*@)?|[:/].*", "", url)
    if proxy_bypass_environment(host) or os.getenv(f"{scheme}_proxy") or os.getenv(f"{scheme}_proxy".upper()):
        return {}
    dump = programs.run("apt-config", "dump").output if programs.find("apt-config") else ""
    settings = {key.lower(): value for key, value in re.findall(r'^Acquire::(\S+) "(.+)";$', dump, re.M)}
    keys = [f"{name}::proxy{suffix}" for suffix in (f"::{host}", "") for name in (scheme, "http")]
    found = [settings[key] for key in keys if key in settings]
    for path in ("/etc/dnf/dnf.conf", "/etc/tdnf/tdnf.conf"):
        found += re.findall(r"^proxy *= *(http\S+)", files.read(path) or "", re.M)
    if not found:
        return {}
    if found[0].upper() == "DIRECT":  # apt's word for no proxy.
        return {scheme: ""}
    return {scheme: found[0]}
