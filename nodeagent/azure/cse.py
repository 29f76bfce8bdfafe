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
_LAYOUT = "NVIDIA_MIG_PROFILE_LAYOUT"
_PROFILE = "GPU_INSTANCE_PROFILE"
_STRATEGY = "NVIDIA_MIG_STRATEGY"
_PRIVATE_REGISTRY = "BOOTSTRAP_PROFILE_CONTAINER_REGISTRY_SERVER"


def _switch(variables: Mapping[str, str], name: str) -> bool | None:
    """The value of a variable that is true or false, or None if it is not set."""
    value = variables.get(name, "").strip().lower()
    if value not in ("", "true", "false"):
        refuse(name, f"it must be true or false, not {value[:40]!r}")
    return value == "true" if value else None


def _validate(name: str, settings: dict[str, Any]) -> None:
    """Validate the settings that come from one variable, so that an error names that variable."""
    try:
        layers.load([(name, json.dumps(settings))])
    except Failure as failure:
        _, _, problem = failure.message.partition(": ")
        refuse(name, problem)


def _mig(variables: Mapping[str, str]) -> dict[str, Any]:
    layout = variables.get(_LAYOUT, "").replace(",", " ").split()
    profile = variables.get(_PROFILE, "").strip()
    mig: dict[str, Any]
    if layout:
        mig = {"layout": layout}
        _validate(_LAYOUT, {"mig": mig})
    elif profile:
        mig = {"profile": profile}
        _validate(_PROFILE, {"mig": mig})
    else:
        return {}
    strategy = variables.get(_STRATEGY, "").strip().lower()
    if strategy not in ("", "none"):
        _validate(_STRATEGY, {"mig": {"strategy": strategy}})
        mig["strategy"] = strategy
    return {"mig": mig}


def _sources(variables: Mapping[str, str]) -> dict[str, Any]:
    is_private = bool(variables.get(_PRIVATE_REGISTRY, "").strip())
    name = _PRIVATE_REGISTRY if is_private else "MCR_REPOSITORY_BASE"
    base = re.sub("^https://", "", variables.get(name, "").strip()).rstrip("/")
    if base in ("", _PUBLIC_REGISTRY):
        return {}
    sources: dict[str, Any] = {
        "sysext": {"repository": f"{base}/azurelinux/{{majorMinor}}/azure-container-linux"}
    }
    if is_private:
        client = variables.get("USER_ASSIGNED_IDENTITY_ID", "").strip() or None
        sources["registries"] = [
            {"host": base.partition("/")[0], "managedIdentity": True, "clientId": client}
        ]
    _validate(name, {"sources": sources})
    return {"sources": sources}


def config_text(variables: Mapping[str, str]) -> str:
    """The configuration that the CSE variables amount to, as JSON."""
    switches = [_switch(variables, name) for name in _SWITCHES]
    gpu_node, installs, plugin, dra = switches
    if all(switch is None for switch in switches):
        refuse("--from-cse-env", f"none of {', '.join(_SWITCHES)} is set; export them, and use `sudo -E`")
    if plugin and dra:
        raise Failure(Cause.BOTH_ALLOCATORS, "ENABLE_MANAGED_GPU and ENABLE_MANAGED_GPU_DRA are both true")
    settings: dict[str, Any] = {
        "version": 1,
        "aks": {"enabled": True, "gpuNode": gpu_node is not False},
        "devicePlugin": {"enabled": bool(plugin)},
        "draDriver": {"gpus": {"enabled": bool(dra)}},
        "dcgm": {"enabled": bool(plugin or dra)},
        "reboot": {"automatic": True},
    }
    if installs is False:
        settings["driver"] = {"source": "preinstalled"}
    settings |= _mig(variables)
    settings |= _sources(variables)
    return json.dumps(settings, indent=2) + "\n"
