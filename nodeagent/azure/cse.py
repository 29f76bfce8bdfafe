"""AgentBaker's CSE variables, as a layer of the configuration."""

import json
import re
from collections.abc import Mapping
from typing import Any

from nodeagent.config import layers
from nodeagent.config.jsonc import refuse
from nodeagent.model.errors import Cause, Failure

_PUBLIC_REGISTRY = "mcr.microsoft.com"
_SWITCHES = ("GPU_NODE", "CONFIG_GPU_DRIVER_IF_NEEDED", "ENABLE_MANAGED_GPU", "ENABLE_MANAGED_GPU_DRA")


def _switch(variables: Mapping[str, str], name: str) -> bool | None:
    value = variables.get(name, "").strip().lower()
    if value not in ("", "true", "false"):
        refuse(name, f"it must be true or false, not {value[:40]!r}")
    return value == "true" if value else None


def _checked(name: str, settings: dict[str, Any]) -> dict[str, Any]:
    """So that an error names the variable."""
    try:
        layers.load([(name, json.dumps(settings))])
    except Failure as failure:
        refuse(name, failure.message.partition(": ")[2])
    return settings


def _mig(variables: Mapping[str, str]) -> dict[str, Any]:
    mig: dict[str, Any] = {}
    if layout := variables.get(name := "NVIDIA_MIG_PROFILE_LAYOUT", "").replace(",", " ").split():
        mig = _checked(name, {"mig": {"layout": layout}})["mig"]
    elif profile := variables.get(name := "GPU_INSTANCE_PROFILE", "").strip():
        mig = _checked(name, {"mig": {"profile": profile}})["mig"]
    strategy = variables.get(name := "NVIDIA_MIG_STRATEGY", "").strip().lower()
    if mig and strategy not in ("", "none"):
        mig |= _checked(name, {"mig": {"strategy": strategy}})["mig"]
    return {"mig": mig} if mig else {}


def _sources(variables: Mapping[str, str]) -> dict[str, Any]:
    private = "BOOTSTRAP_PROFILE_CONTAINER_REGISTRY_SERVER"
    name = private if variables.get(private, "").strip() else "MCR_REPOSITORY_BASE"
    base = re.sub("^https://", "", variables.get(name, "").strip()).rstrip("/")
    if base in ("", _PUBLIC_REGISTRY):
        return {}
    sources: dict[str, Any] = {
        "sysext": {"repository": f"{base}/azurelinux/{{majorMinor}}/azure-container-linux"}
    }
    if name == private:
        client = variables.get("USER_ASSIGNED_IDENTITY_ID", "").strip() or None
        sources["registries"] = [
            {"host": base.partition("/")[0], "managedIdentity": True, "clientId": client}
        ]
    return _checked(name, {"sources": sources})


def text_of(variables: Mapping[str, str]) -> str:
    switches = [_switch(variables, name) for name in _SWITCHES]
    gpu_node, installs, plugin, dra = switches
    if all(switch is None for switch in switches):
        refuse("--from-cse-env", f"none of {', '.join(_SWITCHES)} is set; export them, and use `sudo -E`")
    if plugin and dra:
        raise Failure(Cause.BOTH_ALLOCATORS, "ENABLE_MANAGED_GPU and ENABLE_MANAGED_GPU_DRA are both true")
    settings = {
        "version": 1,
        "aks": {"enabled": True, "gpuNode": gpu_node is not False},
        "devicePlugin": {"enabled": bool(plugin)},
        "draDriver": {"gpus": {"enabled": bool(dra)}},
        "dcgm": {"enabled": bool(plugin or dra)},
        "reboot": {"automatic": True},
        **({"driver": {"source": "preinstalled"}} if installs is False else {}),
        **_mig(variables),
        **_sources(variables),
    }
    return json.dumps(settings, indent=2) + "\n"
