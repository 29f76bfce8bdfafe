"""Azure's instance metadata service. Whatever must never reach a log contains LAB-SECRET."""

import json
import os
import time
from functools import cache
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from . import web
from .controls import FAULTS, called, delay, fault, setting

TAGS = Path("/etc/lab/tags")


def compute() -> dict[str, object]:
    lines = TAGS.read_text().splitlines() if TAGS.exists() else []
    tags = {"team": "ml", "token": "LAB-SECRET-tag"} | dict(
        line.split("=", 1) for line in lines if "=" in line
    )
    return {
        "azEnvironment": "AzurePublicCloud",
        "location": "westus3",
        "zone": "",
        "name": os.uname().nodename,
        "osType": "Linux",
        "sku": "2404",
        "vmId": "00000000-0000-0000-0000-000000000001",
        "vmSize": setting("SKU"),
        "securityProfile": {"secureBootEnabled": "false", "virtualTpmEnabled": "false"},
        "subscriptionId": "LAB-SECRET-subscription",
        "userData": "LAB-SECRET-user-data",
        "publicKeys": [{"keyData": "ssh-ed25519 LAB-SECRET-key", "path": "/root/.ssh/authorized_keys"}],
        "tags": ";".join(f"{name}:{value}" for name, value in tags.items()),
        "tagsList": [{"name": name, "value": value} for name, value in tags.items()],
    }


@cache
def first_request(_fault_set_at: int) -> float:
    return time.monotonic()


def injected_status() -> int | None:
    """STATUS:SECONDS counts from the first request that meets it."""
    if (value := fault("imds")) is None:
        return None
    status, _, seconds = value.partition(":")
    if seconds and time.monotonic() > first_request((FAULTS / "imds").stat().st_mtime_ns) + float(seconds):
        return None
    return int(status or 500)


class Imds(web.Handler):
    def do_GET(self) -> None:
        called(f"imds GET {self.path}")
        delay("imds")
        while fault("imds") == "hang":
            time.sleep(0.1)
        if fault("imds") == "garbage":
            self.reply(200, b"<html><body>Please sign in</body></html>", "text/html")
            return
        status, document = self.answer()
        self.reply(status, json.dumps(document).encode(), "application/json; charset=utf-8")

    def answer(self) -> tuple[int, object]:
        url = urlsplit(self.path)
        if status := injected_status():
            return status, {"error": "The lab injected this failure"}
        if self.headers["Metadata"] != "true" or "X-Forwarded-For" in self.headers:
            return 400, {"error": "Bad request: the Metadata header is missing, or a proxy was used"}
        if "api-version" not in parse_qs(url.query):
            return 400, {"error": "Bad request: api-version is missing"}
        match url.path.rstrip("/"):
            case "/metadata/instance":
                return 200, {"compute": compute(), "network": {"interface": []}}
            case "/metadata/instance/compute":
                return 200, compute()
        return 404, {"error": "Not found"}


if __name__ == "__main__":
    web.serve(Imds)
