"""As much of a Kubernetes client as the DRA plugins need."""

import base64
import json
import os
import ssl
import sys
import tempfile
from http.client import HTTPSConnection
from pathlib import Path

import yaml


class Cluster:
    def __init__(self, kubeconfig: str) -> None:
        if not os.path.isfile(kubeconfig):
            sys.exit(f"Error: create client configuration: no kubeconfig at {kubeconfig!r}")
        config = yaml.safe_load(Path(kubeconfig).read_text())
        cluster, user = config["clusters"][0]["cluster"], config["users"][0]["user"]

        def pem(section: dict, key: str) -> str:
            if f"{key}-data" in section:
                return base64.b64decode(section[f"{key}-data"]).decode()
            return Path(kubeconfig).parent.joinpath(section[key]).read_text() if key in section else ""

        self.address = cluster["server"].removeprefix("https://")
        self.tls = ssl.create_default_context(cadata=pem(cluster, "certificate-authority"))
        self.headers = {"Content-Type": "application/json"}
        if "token" in user:
            self.headers["Authorization"] = f"Bearer {user['token']}"
        if certificate := pem(user, "client-certificate"):
            with tempfile.NamedTemporaryFile("w") as chain:
                print(certificate, pem(user, "client-key"), sep="\n", file=chain, flush=True)
                self.tls.load_cert_chain(chain.name)

    def request(self, method: str, path: str, body: dict | None = None) -> dict:
        connection = HTTPSConnection(self.address, context=self.tls, timeout=10)
        try:
            connection.request(method, path, body and json.dumps(body), self.headers)
            response = connection.getresponse()
            if response.status >= 300:
                raise OSError(f"{method} {path}: {response.status} {response.read().decode().strip()}")
            return json.load(response)
        finally:
            connection.close()
