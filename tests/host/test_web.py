"""The HTTP clients, against a server on the loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from nodeagent.errors import Failure
from nodeagent.host import imds, kubeapi

DOCUMENT = {"vmSize": "Standard_NC6", "sku": "2204", "tagsList": [{"name": "team", "value": "s3cret"}]}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, dict(self.headers)))
        status, body = self.server.answers.pop(0)
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_imds_is_asked_directly_whatever_the_proxy_variables_say(server, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:9")
    monkeypatch.delenv("no_proxy", raising=False)
    server.answers = [(200, DOCUMENT)]

    instance = imds.ask(server.url, 5)

    [(path, headers)] = server.requests
    assert (path, headers["Metadata"]) == ("/metadata/instance/compute?api-version=2021-02-01", "true")
    assert (instance.size, instance.tags) == ("Standard_NC6", {"team": "s3cret"})


@pytest.mark.parametrize(
    ("status", "body", "transient"),
    [
        *[(status, b"s3cret", True) for status in (404, 410, 429, 500, 503, 200)],
        *[(status, b"s3cret", False) for status in (400, 403, 302)],
        (200, DOCUMENT | {"vmSize": "a\ns3cret"}, True),
        (200, DOCUMENT | {"vmSize": 7}, True),
        (200, ["s3cret"], True),
        (200, b"[" * 100_000, True),
        (200, b" " * (2 << 20), False),
    ],
    ids=lambda value: repr(value)[:12],
)
def test_a_bad_answer_is_234_is_retried_only_if_it_may_pass_and_is_never_quoted(
    server, status, body, transient
):
    server.answers = [(status, body)]

    with pytest.raises(Failure) as caught:
        imds.ask(server.url, 5)

    assert (caught.value.cause.code, caught.value.transient) == (234, transient)
    assert "s3cret" not in caught.value.message


