"""Certificate authorities that Go accepts and RFC 5280 does not, as older clusters and many proxies have."""

import select
import socket
import ssl
import subprocess
import sys
import threading
from contextlib import suppress
from http.server import HTTPServer
from types import SimpleNamespace

import pytest
import requests
import urllib3

from nodeagent.kube import kubeapi
from nodeagent.model.errors import Cause, Failure
from nodeagent.system.web import http
from tests.web import Handler

OPENSSL_CONFIG = """
[req]
distinguished_name = name
[name]
[authority]
basicConstraints = CA:true
subjectKeyIdentifier = none
authorityKeyIdentifier = none
[server]
subjectAltName = IP:127.0.0.1
subjectKeyIdentifier = none
authorityKeyIdentifier = none
"""


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    """Two authorities with no key identifiers and no key usage, and a server's certificate from the first."""
    directory = tmp_path_factory.mktemp("pki")
    (directory / "openssl.cnf").write_text(OPENSSL_CONFIG)
    for name, kind, signer in (
        ("ca", "authority", ""),
        ("stranger", "authority", ""),
        ("server", "server", "-CA ca.crt -CAkey ca.key"),
    ):
        command = "openssl req -x509 -config openssl.cnf -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc"
        command += f" -extensions {kind} -subj /CN={name} -keyout {name}.key -out {name}.crt {signer}"
        subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)
    return directory


@pytest.fixture(autouse=True)
def as_on_the_bundled_python(monkeypatch, pki):
    """urllib3 turns the strict checks on from Python 3.13. The host's trust store has the first authority."""
    monkeypatch.setattr(urllib3.util.ssl_, "sys", SimpleNamespace(**vars(sys) | {"version_info": (3, 13)}))
    monkeypatch.setenv("SSL_CERT_FILE", str(pki / "ca.crt"))
    for name in ("https_proxy", "no_proxy", "all_proxy", "requests_ca_bundle", "curl_ca_bundle"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


class Tunnelling(Handler):
    """Also a proxy, to ports of the loopback."""

    def do_CONNECT(self):
        self.server.tunnels.append(self.path)
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as far:
            self.send_response(200)
            self.end_headers()
            other = {self.connection: far, far: self.connection}
            with suppress(OSError):
                while data := (near := select.select(list(other), [], [], 5)[0][0]).recv(65536):
                    other[near].sendall(data)


@pytest.fixture
def serve(pki):
    servers = []

    def serve(scheme):
        server = HTTPServer(("127.0.0.1", 0), Tunnelling)
        if scheme == "https":
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(pki / "server.crt", pki / "server.key")
            server.socket = context.wrap_socket(server.socket, server_side=True)
        server.requests, server.changes, server.tunnels = [], [], []
        server.answers, server.url = [(200, {})], f"{scheme}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.002,), daemon=True).start()
        servers.append(server)
        return server

    yield serve
    for server in servers:
        server.shutdown()
        server.server_close()


def test_the_strict_checks_refuse_this_authority(serve, pki):
    with pytest.raises(requests.exceptions.SSLError, match="Key Identifier"):
        requests.get(serve("https").url, verify=pki / "ca.crt", timeout=5)


@pytest.mark.parametrize("proxy_scheme", [None, "http", "https"])
def test_an_api_server_is_trusted_directly_and_through_a_proxy(serve, pki, kubeconfig, proxy_scheme):
    cluster = {"server": serve("https").url, "certificate-authority": str(pki / "ca.crt")}
    if proxy_scheme:
        proxy = serve(proxy_scheme)
        cluster["proxy-url"] = proxy.url

    assert kubeapi.request(kubeconfig(**cluster), "GET", "/") is not None
    assert not proxy_scheme or len(proxy.tunnels) == 1


def test_a_registry_is_trusted_by_the_hosts_store(serve):
    with http.opened(f"{serve('https').url}/v2/", Cause.PACKAGE_INSTALL_FAILED) as reply:
        assert reply.status == 200


@pytest.mark.parametrize(("host", "authority"), [("127.0.0.1", "stranger.crt"), ("localhost", "ca.crt")])
def test_another_authority_or_another_name_is_still_refused(serve, pki, kubeconfig, host, authority):
    server = serve("https")
    cluster = {
        "server": f"https://{host}:{server.server_port}",
        "certificate-authority": str(pki / authority),
    }

    with pytest.raises(Failure, match="certificate verify failed"):
        kubeapi.request(kubeconfig(**cluster), "GET", "/")

    assert server.requests == []


@pytest.mark.filterwarnings("ignore::urllib3.exceptions.InsecureRequestWarning")
def test_a_kubeconfig_may_skip_the_check(serve, kubeconfig):
    cluster = {"server": f"https://localhost:{serve('https').server_port}", "insecure-skip-tls-verify": True}

    assert kubeapi.request(kubeconfig(**cluster), "GET", "/") is not None
