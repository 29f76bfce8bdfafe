"""Machines and configurations for the tests that need no guest."""

import json

from nodeagent.config import layers
from nodeagent.model.facts import Facts, PciDevice, System
from nodeagent.plan import planner

K80, V100, T4, A100, A10, H100, B200, GB200 = 0x102D, 0x1DB5, 0x1EB8, 0x20B0, 0x2236, 0x2330, 0x2901, 0x2941


def configured(settings=None):
    return layers.load([("config.json", json.dumps(settings or {}))])


def machine(*devices, switches=0, subsystem=0, os="ubuntu-24.04", **facts):
    gpus = tuple(PciDevice(f"{n + 1:04x}:00:00.0", device, subsystem) for n, device in enumerate(devices))
    bridges = tuple(PciDevice(f"{n + 0x100:04x}:00:00.0", 0x22A3) for n in range(switches))
    return Facts(**{"system": System(os, os), "gpus": gpus, "switches": bridges} | facts)


def planned(facts, settings=None):
    return planner.plan(configured(settings), facts)


def write_tree(root, files):
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
    return root
