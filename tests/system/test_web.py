"""IMDS's client, against a server on the loopback."""

import pytest

from nodeagent.azure import imds
from nodeagent.model.errors import Failure

DOCUMENT = {"vmSize": "Standard_NC6", "sku": "2204", "tagsList": [{"name": "team", "value": "s3cret"}]}


def test_imds_is_asked_directly_whatever_the_proxy_variables_say(web, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:9")
    monkeypatch.delenv("no_proxy", raising=False)
    web.answers = [(200, DOCUMENT)]

    instance = imds.ask(web.url, 5)

    [(path, headers)] = web.requests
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
def test_a_bad_answer_is_234_is_retried_only_if_it_may_pass_and_is_never_quoted(web, status, body, transient):
    web.answers = [(status, body)]

    with pytest.raises(Failure) as caught:
        imds.ask(web.url, 5)

    assert (caught.value.cause.code, caught.value.transient) == (234, transient)
    assert "s3cret" not in caught.value.message
