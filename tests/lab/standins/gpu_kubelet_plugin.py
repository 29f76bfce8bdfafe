"""NVIDIA's DRA plugin: publishes the node's ResourceSlice, and prepares claims through CDI."""

import json
import os
import signal
import ssl
import sys
import threading
import time
from http.client import HTTPException, HTTPSConnection
from pathlib import Path

import yaml

from . import cdi, flags, nvml, rpc
from .controls import delay, fault
from .rpc import field, fields

DRIVER = "gpu.nvidia.com"
CDI_KIND = "k8s.gpu.nvidia.com/claim"
API = "/apis/resource.k8s.io/v1"
# How long the real plugin takes to put back a slice that a restarted kubelet deleted.
REPUBLISH_SECONDS = 56
FLAGS = {
    "node-name": None,
    "image-name": None,
    "kubeconfig": "",
    "container-driver-root": "/driver-root",
    "nvidia-driver-root": "/",
    "cdi-root": "/etc/cdi",
    "nvidia-cdi-hook-path": "",
    "namespace": "default",
    "kubelet-registrar-directory-path": "/var/lib/kubelet/plugins_registry",
    "kubelet-plugins-directory-path": "/var/lib/kubelet/plugins",
    "healthcheck-port": "-1",
    "http-endpoint": "",
    "feature-gates": "",
    "additional-xids-to-ignore": "",
}


class Cluster:
    def __init__(self, kubeconfig: str) -> None:
        if not os.path.isfile(kubeconfig):
            sys.exit(f"Error: create client configuration: no kubeconfig at {kubeconfig!r}")
        config = yaml.safe_load(Path(kubeconfig).read_text())
        cluster, user = config["clusters"][0]["cluster"], config["users"][0]["user"]
        self.address = cluster["server"].removeprefix("https://")
        self.tls = ssl.create_default_context(cafile=cluster["certificate-authority"])
        self.tls.load_cert_chain(user["client-certificate"], user["client-key"])

    def request(self, method: str, path: str, body: dict | None = None) -> dict:
        connection = HTTPSConnection(self.address, context=self.tls, timeout=10)
        try:
            connection.request(method, path, body and json.dumps(body), {"Content-Type": "application/json"})
            response = connection.getresponse()
            if response.status >= 300:
                raise OSError(f"{method} {path}: {response.status} {response.read().decode().strip()}")
            return json.load(response)
        finally:
            connection.close()


class Plugin:
    def __init__(self, options) -> None:
        self.node = options.node_name
        self.cdi_root = Path(options.cdi_root)
        self.cluster = Cluster(options.kubeconfig)
        self.version, gpus = nvml.discover()
        self.gpus = {f"gpu-{gpu.minor}": gpu for gpu in gpus}
        self.registered = threading.Event()

    def on_registered(self, _request: bytes, _context) -> bytes:
        self.registered.set()
        return b""

    def keep_published(self) -> None:
        # The real plugin is slow enough that a running kubelet has found it before its slice appears.
        self.registered.wait(2)
        published = False
        while True:
            try:
                if published and not self.slices():
                    published = False
                    time.sleep(REPUBLISH_SECONDS)
                if not published and fault("dra-silent") is None:
                    self.publish()
                    published = True
            except (OSError, HTTPException) as error:
                print(f"ResourceSlice not published: {error}", flush=True)
            time.sleep(1)

    def slices(self) -> list[dict]:
        selector = f"spec.nodeName={self.node},spec.driver={DRIVER}"
        return self.cluster.request("GET", f"{API}/resourceslices?fieldSelector={selector}")["items"]

    def publish(self) -> None:
        node = self.cluster.request("GET", f"/api/v1/nodes/{self.node}")["metadata"]
        owner = {
            "apiVersion": "v1",
            "kind": "Node",
            "name": self.node,
            "uid": node["uid"],
            "controller": True,
        }
        spec = {
            "driver": DRIVER,
            "nodeName": self.node,
            "pool": {"name": self.node, "generation": 1, "resourceSliceCount": 1},
            "devices": [self.describe(name, gpu) for name, gpu in self.gpus.items()],
        }
        if existing := self.slices():
            path = f"{API}/resourceslices/{existing[0]['metadata']['name']}"
            self.cluster.request("PUT", path, existing[0] | {"spec": spec})
        else:
            metadata = {"generateName": f"{self.node}-{DRIVER}-", "ownerReferences": [owner]}
            self.cluster.request("POST", f"{API}/resourceslices", {"metadata": metadata, "spec": spec})

    def describe(self, name: str, gpu: nvml.Gpu) -> dict:
        return {
            "name": name,
            "attributes": {
                "type": {"string": "gpu"},
                "uuid": {"string": gpu.uuid},
                "productName": {"string": gpu.name},
                "driverVersion": {"version": ".".join(str(int(part)) for part in self.version.split("."))},
            },
            "capacity": {"memory": {"value": f"{gpu.memory >> 20}Mi"}},
        }

    def prepare(self, request: bytes, _context) -> bytes:
        return field(
            1, *(field(1, claim[1]) + field(2, self.prepare_one(*claim)) for claim in claims(request))
        )

    def prepare_one(self, namespace: str, uid: str, name: str) -> bytes:
        try:
            claim = self.cluster.request("GET", f"{API}/namespaces/{namespace}/resourceclaims/{name}")
            results = claim["status"]["allocation"]["devices"]["results"]
            devices = {f"{uid}-{result['device']}": [self.gpus[result["device"]]] for result in results}
            cdi.save(self.spec_path(uid), cdi.spec(CDI_KIND, self.version, devices))
        except OSError as error:
            return field(2, f"error preparing devices for claim {uid}: {error}")
        prepared = (
            field(1, result["request"])
            + field(2, result["pool"])
            + field(3, result["device"])
            + field(4, f"{CDI_KIND}={uid}-{result['device']}")
            for result in results
        )
        return field(1, *prepared)

    def unprepare(self, request: bytes, _context) -> bytes:
        uids = [uid for _, uid, _ in claims(request)]
        for uid in uids:
            self.spec_path(uid).unlink(missing_ok=True)
        return field(1, *(field(1, uid) + field(2, b"") for uid in uids))

    def spec_path(self, uid: str) -> Path:
        return self.cdi_root / f"k8s.gpu.nvidia.com-claim_{uid}.yaml"


def claims(request: bytes) -> list[list[str]]:
    """Each claim's namespace, uid and name."""
    return [[fields(claim)[number][0].decode() for number in (1, 2, 3)] for claim in fields(request)[1]]


def main() -> None:
    options = flags.parse(FLAGS)
    delay("dra")
    if fault("dra") is not None:
        sys.exit("Error: error creating driver: the lab injected this failure")
    if not options.nvidia_cdi_hook_path and not os.path.exists("/usr/bin/nvidia-cdi-hook"):
        sys.exit("Error: error reading nvidia-cdi-hook: no such file or directory")
    flags.require_driver_root(options.container_driver_root)
    plugin = Plugin(options)

    registration = Path(options.kubelet_registrar_directory_path, f"{DRIVER}-reg.sock")
    endpoint = Path(options.kubelet_plugins_directory_path, DRIVER, "dra.sock")
    if not registration.parent.is_dir():
        sys.exit(f"Error: start registrar: listen on {registration}: no such file or directory")
    endpoint.parent.mkdir(parents=True, exist_ok=True)
    info = field(1, "DRAPlugin") + field(2, DRIVER) + field(3, str(endpoint)) + field(4, "v1.DRAPlugin")
    preparing = {"NodePrepareResources": plugin.prepare, "NodeUnprepareResources": plugin.unprepare}
    registering = {"GetInfo": lambda *_: info, "NotifyRegistrationStatus": plugin.on_registered}
    servers = {
        endpoint: rpc.serve(endpoint, "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin", preparing),
        registration: rpc.serve(registration, "pluginregistration.Registration", registering),
    }
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(0))
    try:
        plugin.keep_published()
    finally:
        for socket, server in servers.items():
            server.stop(0).wait()
            socket.unlink(missing_ok=True)


if __name__ == "__main__":
    main()
