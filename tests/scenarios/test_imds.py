from tests.scenarios.operator import T4

REQUIRED = {"imds": {"enabled": True}}


def a_lookup_that_keeps_failing_is_error_234_and_passes_unaided(node):
    node.fault("imds", "500")

    assert "HTTP 500" in node.refused(REQUIRED | {"timeouts": {"imdsSeconds": 2}}, code=234)

    assert len(node.calls("imds")) > 1
    assert node.calls("postinst") == []
    assert "set sku to skip" in " ".join(node.journal("-x NODEAGENT_CODE=234").replace("░", "").split())
    node.lift("imds")
    assert node.becomes("waiting: waiting for kubelet")["sku"] == T4


def a_warm_boot_uses_the_last_answer_and_no_repository_and_an_outage_only_warns(node):
    node.start({})
    node.fault("imds", "down")
    downloads = len(node.calls("archive"))

    node.reboot()

    node.run("nodeagent wait --for driver --timeout 60")
    status = node.until_status(lambda status: status["warnings"])
    assert (status["sku"], status["error"], status["warnings"][0][:4]) == (T4, None, "E234")
    assert len(node.calls("archive")) == downloads
    node.lift("imds")
    node.until_status(lambda status: not status["warnings"])


def test_imds_fails_at_the_first_boot_and_at_a_later_one(boot):
    node = boot(T4, kubernetes=False)

    a_lookup_that_keeps_failing_is_error_234_and_passes_unaided(node)
    a_warm_boot_uses_the_last_answer_and_no_repository_and_an_outage_only_warns(node)


def test_a_missing_route_is_named(boot):
    node = boot(T4, kubernetes=False, baked=True)
    node.run("ip address del 192.0.2.10/24 dev eth0")
    config = {"imds": {"enabled": True, "endpoint": "http://192.0.2.10"}, "timeouts": {"imdsSeconds": 1}}

    assert "there is no route to 192.0.2.10 (lo is up" in node.refused(config, code=234)


def test_imds_bypasses_the_proxy_that_downloads_use_and_its_password_stays_out_of_the_journal(boot):
    node = boot(T4, kubernetes=False)
    node.run("systemctl set-environment http_proxy=http://user:LAB-SECRET@127.0.0.1:9")

    message = node.refused(REQUIRED | {"timeouts": {"downloadSeconds": 1}}, code=83)

    assert node.status()["sku"] == T4
    assert "through the proxy" in message
    assert "LAB-SECRET" not in node.read("/run/nodeagent/status.json")
