import pytest

from tests.scenarios.operator import H100, T4

REQUIRED = {"imds": {"enabled": True}}


def test_a_temporary_410_is_waited_out(boot):
    node = boot(T4, kubernetes=False, baked=True)
    node.fault("imds", "410:5")

    assert node.start(REQUIRED)["sku"] == T4
    assert len(node.calls("imds")) > 3


@pytest.mark.parametrize(
    ("fault", "why"), [("500", "HTTP 500"), ("down", "Connection refused"), ("garbage", "not JSON")]
)
def test_a_lookup_that_keeps_failing_is_error_234_and_says_why(boot, fault, why):
    node = boot(T4, kubernetes=False)
    node.fault("imds", fault)

    assert why in node.refused(REQUIRED | {"timeouts": {"imdsSeconds": 2}}, code=234)

    assert node.calls("postinst") == []
    assert "set sku to skip" in " ".join(node.journal("-x NODEAGENT_CODE=234").replace("░", "").split())
    node.lift("imds")
    assert node.becomes("waiting: waiting for kubelet")["sku"] == T4


def test_an_outage_is_a_warning_where_the_hardware_settles_the_choice(boot):
    node = boot(kubernetes=False, baked=True)
    node.fault("imds", "hang")

    status = node.start()

    assert (status["sku"], status["error"]) == (None, None)
    assert status["warnings"][0].startswith("E234")
    node.lift("imds")
    node.until(f"nodeagent status | grep {H100}")


def test_a_warm_boot_uses_the_last_answer_and_no_repository(boot):
    node = boot(T4, kubernetes=False)
    node.start()
    node.fault("imds", "down")
    downloads = len(node.calls("archive"))

    node.reboot()

    node.run("nodeagent wait --for driver --timeout 60")
    assert node.status()["sku"] == T4
    assert len(node.calls("archive")) == downloads


def test_the_last_answer_is_not_used_after_a_resize(boot):
    node = boot(T4, kubernetes=False, baked=True)
    node.start()
    node.fault("imds", "down")

    node.run("lab gpus 4")
    node.reboot()

    node.run("nodeagent wait --for driver --timeout 60")
    assert node.status()["sku"] is None


def test_a_missing_route_is_named(boot):
    node = boot(T4, kubernetes=False, baked=True)
    node.run("ip route del default")
    config = {"imds": {"enabled": True, "endpoint": "http://198.51.100.7"}, "timeouts": {"imdsSeconds": 1}}

    assert "there is no route to 198.51.100.7 (lo is up" in node.refused(config, code=234)


def test_imds_bypasses_the_proxy_that_downloads_use_and_its_password_stays_out_of_the_journal(boot):
    node = boot(T4, kubernetes=False)
    node.run("systemctl set-environment http_proxy=http://user:LAB-SECRET@127.0.0.1:9")

    message = node.refused(REQUIRED | {"timeouts": {"downloadSeconds": 1}}, code=83)

    assert node.status()["sku"] == T4
    assert "through the proxy" in message
    assert "LAB-SECRET" not in node.read("/run/nodeagent/status.json")
