import base64
import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from nodeagent.kube import kubeapi
from nodeagent.kube.kubeconfig import Kubeconfig, Unreachable
from nodeagent.model.errors import Failure
from nodeagent.system import processes


def piece(uuid, generation=1, count=1, pool="n1"):
    devices = [{"name": "n", "basic": {"attributes": {"uuid": {"string": uuid}}}}]
    pool = {"name": pool, "generation": generation, "resourceSliceCount": count}
    return {"spec": {"pool": pool, "devices": devices}}


SERVED = 200, {"versions": [{"version": "v1beta1"}]}


@pytest.mark.parametrize(
    ("slices", "devices"),
    [
        ([piece("a", 2, 2), piece("old"), piece("b", 2, 2)], {"a", "b"}),
        ([piece("old"), piece("a", 2, 2)], set()),
        ([piece("a", 2), piece("b", pool="other")], {"a", "b"}),
        (None, set()),
    ],
)
def test_each_pools_newest_generation_counts_once_it_is_whole(web, kubeconfig, slices, devices):
    web.answers = [SERVED, (200, {"items": slices})]

    assert kubeapi.published(kubeconfig(), "n1", "gpu.nvidia.com") == devices

    assert web.requests[1][0].startswith(
        "/apis/resource.k8s.io/v1beta1/resourceslices?fieldSelector=spec.node"
    )


@pytest.mark.parametrize("items", [7, [7], [{"spec": {}}], [piece(7)], [piece("a", "1")]])
def test_slices_of_the_wrong_shape_are_an_outage(web, kubeconfig, items):
    web.answers = [SERVED, (200, {"items": items})]

    with pytest.raises(Unreachable):
        kubeapi.published(kubeconfig(), "n1", "gpu.nvidia.com")


@pytest.mark.parametrize(("status", "error"), [(401, Failure), (503, Unreachable), (200, Unreachable)])
def test_a_refused_credential_is_a_failure_and_an_outage_is_not(web, kubeconfig, status, error):
    web.answers = [(status, b"<html>")]

    with pytest.raises(error):
        kubeapi.resource_version(kubeconfig())


def sent_token(web, config, status=200):
    web.answers = [(status, {})]
    kubeapi.request(config, "GET", "/")
    return web.requests[-1][1]["Authorization"].removeprefix("Bearer ")


def test_a_token_file_is_read_for_each_request(web, kubeconfig, tmp_path):
    config = kubeconfig({"tokenFile": "token"})

    for token in ("first", "rotated"):
        (tmp_path / "token").write_text(f"{token}\n")
        assert sent_token(web, config) == token


def test_embedded_keys_are_used_from_memory(kubeconfig):
    user = {
        f"client-{part}-data": base64.b64encode(part.encode()).decode() for part in ("certificate", "key")
    }

    with ExitStack() as stack:
        _, options = kubeconfig(user).connection(stack)
        assert [Path(path).read_text() for path in options["cert"]] == ["certificate", "key"]
        assert all(Path(path).stat().st_nlink == 0 for path in options["cert"])


def plugin(tmp_path, expiry=None, code=0):
    """An exec plugin whose token counts its runs."""
    script = (
        "import json, os, sys; log = open(sys.argv[1], 'a'); log.write('x'); "
        "assert json.loads(os.environ['KUBERNETES_EXEC_INFO'])['kind'] == 'ExecCredential'; "
        f"status = {{'token': os.environ['WHO'] + str(log.tell()), 'expirationTimestamp': {expiry!r}}}; "
        f"print(json.dumps({{'status': status}})); print('s3cret', file=sys.stderr); sys.exit({code})"
    )
    settings = {"apiVersion": "client.authentication.k8s.io/v1", "env": [{"name": "WHO", "value": "s3cret"}]}
    return {"exec": settings | {"command": sys.executable, "args": ["-c", script, str(tmp_path / "runs")]}}


@pytest.mark.parametrize(
    ("expiry", "second"),
    [(None, "s3cret1"), ("2999-01-01T00:00:00Z", "s3cret1"), ("2020-01-01T00:00:00Z", "s3cret2")],
)
def test_an_exec_plugin_runs_again_only_once_its_token_has_expired(web, kubeconfig, tmp_path, expiry, second):
    config = kubeconfig(plugin(tmp_path, expiry))

    assert [sent_token(web, config), sent_token(web, config)] == ["s3cret1", second]


def test_a_token_that_is_refused_is_asked_for_anew(web, kubeconfig, tmp_path):
    config = kubeconfig(plugin(tmp_path))
    with pytest.raises(Failure):
        sent_token(web, config, 401)

    assert sent_token(web, config) == "s3cret2"


def test_what_a_failing_exec_plugin_prints_is_not_quoted(web, kubeconfig, tmp_path):
    with pytest.raises(Unreachable, match="gave no credential") as caught:
        sent_token(web, kubeconfig(plugin(tmp_path, code=1)))

    assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize("text", ["token: s3cret: [", "[]", json.dumps({"current-context": "s3cret"})])
def test_a_broken_kubeconfig_is_not_quoted(tmp_path, text):
    (tmp_path / "k").write_text(text)

    with pytest.raises(Failure, match="not a valid kubeconfig") as caught:
        kubeapi.request(Kubeconfig(str(tmp_path / "k")), "GET", "/")

    assert "s3cret" not in caught.value.message


@pytest.mark.parametrize(("exempt", "proxies"), [("", {"all": "http://proxy.test"}), (".example", {})])
def test_kubelets_own_proxy_is_used(kubeconfig, monkeypatch, exempt, proxies):
    monkeypatch.setattr(
        processes, "environment", lambda _: {"HTTPS_PROXY": "http://proxy.test", "NO_PROXY": exempt}
    )
    config = Kubeconfig(kubeconfig(server="https://api.example").path, reader=1)

    assert config.connection(ExitStack())[1]["proxies"] == proxies


RACE = """
import sys, threading, time
from concurrent.futures import ThreadPoolExecutor
from nodeagent.kube.kubeconfig import Kubeconfig

begun = threading.Event()

def dawdle(event, arguments):
    if event == "import" and arguments[0] == "requests.exceptions":
        begun.set()
        time.sleep(0.3)

sys.addaudithook(dawdle)
download = ThreadPoolExecutor().submit(__import__, "requests")
assert begun.wait(30)
Kubeconfig("")._proxies("https://api.example", {})
download.result()
"""


def test_the_first_report_can_coincide_with_the_first_download():
    subprocess.run([sys.executable, "-c", RACE], check=True)
