"""How GPUs reach pods: the choice of strategy, its fit with the runtime, and what a test container shows."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodeagent.allocators.device_plugin import only_adds_xids
from nodeagent.allocators.injection import fit, strategy
from nodeagent.allocators.injection.canary import shortfall
from nodeagent.allocators.injection.strategy import Strategy, Wishes
from nodeagent.kube import canary, grants, grpc
from nodeagent.kube.cri import Runtime
from nodeagent.kube.distributions.standard import K3S
from nodeagent.kube.grpc import field
from nodeagent.kube.kubelet_startup import Startup
from nodeagent.kube.plugins import DEVICE_PLUGIN, DRA_DRIVER
from nodeagent.kube.runtimes.containerd_config import Runtimes
from nodeagent.model.errors import Failure
from nodeagent.system.units.machines import HOST

LOG = """\
2026-01-01T00:00:00Z stdout F canary device /dev/nvidia3
2026-01-01T00:00:00Z stdout F canary device /dev/nvidiactl
2026-01-01T00:00:00Z stdout F canary opened /dev/nvidia3
2026-01-01T00:00:00Z stdout F canary library /usr/lib64/libcuda.so.580.1
2026-01-01T00:00:00Z stdout F canary library /usr/lib64/libnvidia-ml.so.580.1
2026-01-01T00:00:00Z stdout F canary end .
"""


@pytest.mark.parametrize(
    ("plugin", "asked", "serves_by_variable", "why_no_cdi", "chosen"),
    [
        (DEVICE_PLUGIN, "auto", False, None, "cdi-cri"),
        (None, "auto", False, None, "envvar"),
        (None, "cdi-cri", False, None, "cdi-cri"),
        (DEVICE_PLUGIN, "auto", True, None, "envvar"),
        (DEVICE_PLUGIN, "auto", False, "containerd is old", "envvar"),
        (DEVICE_PLUGIN, "cdi-cri", True, "containerd is old", "cdi-cri"),
        (DEVICE_PLUGIN, "envvar", False, None, "envvar"),
        (DRA_DRIVER, "envvar", True, None, "cdi-cri"),
    ],
)
def test_auto_is_cdi_unless_that_cannot_work_or_would_change_a_node(
    plugin, asked, serves_by_variable, why_no_cdi, chosen
):
    wishes = Wishes(plugin=plugin, strategy=asked, may_edit=True)

    assert strategy.decide(wishes, serves_by_variable, why_no_cdi).name == chosen


def containerd(version, cdi):
    return "containerd", version, Runtimes("runc", {}, cdi)


@pytest.mark.parametrize(
    ("name", "about", "words"),
    [
        ("cdi-cri", containerd("2.1.9", cdi=True), None),
        ("cdi-cri", ("cri-o", "1.34.11", None), None),
        ("cdi-cri", containerd("1.7.24", cdi=False), "enable_cdi to true in /var/lib/rancher/k3s/"),
        ("cdi-cri", ("containerd", "2.1.9", Runtimes("runc", {}, True, {}, ("/etc/cdi",))), "cdi_spec_dirs"),
        ("cdi-cri", containerd("1.7.1", cdi=True), "too old"),
        ("cdi-cri", ("containerd", "2.1.9", None), "lacks"),
        ("cdi-cri", ("cri-o", "1.27.4", None), "too old"),
        ("envvar", containerd("2.1.9", cdi=True), "deviceListStrategy to cdi-cri"),
        ("envvar", containerd("1.6.20", cdi=False), "default_runtime_name"),
        ("envvar", ("docker", "27.0.1", None), "toolkit.enabled"),
    ],
)
def test_a_runtime_that_does_not_fit_is_named_with_its_socket_and_the_setting(
    monkeypatch, name, about, words
):
    monkeypatch.setattr(fit.containerd, "why_not_used_by_kubelet", lambda _: "it is elsewhere")
    runtime = Runtime("/run/other.sock", HOST, 1, *about, None)
    wishes = Wishes(plugin=DEVICE_PLUGIN, strategy=name, may_edit=True)
    arguments = wishes, Strategy(name, "it was asked for"), Startup(K3S, "k3s.service", [], None), runtime

    if words is None:
        assert fit.refuse_misfit(*arguments) is None
        return
    with pytest.raises(Failure, match=words) as raised:
        fit.refuse_misfit(*arguments)
    assert (raised.value.cause.code, "/run/other.sock" in raised.value.message) == (94, True)


@pytest.mark.parametrize(
    ("must_open", "must_see", "version", "why"),
    [
        (["/dev/nvidia3"], ["/dev/nvidiactl"], "580.1", None),
        (["/dev/nvidia0"], [], "580.1", "has no /dev/nvidia0"),
        (["/dev/nvidia3"], ["/dev/gdrdrv"], "580.1", "has no /dev/gdrdrv"),
        (["/dev/nvidiactl"], [], "580.1", "cannot open /dev/nvidiactl"),
        (["/dev/nvidia3"], [], "580.10", "has no libcuda.so.580.10"),
    ],
)
def test_a_container_must_open_its_nodes_and_have_the_loaded_drivers_libraries(
    must_open, must_see, version, why
):
    found = shortfall(canary.parse(LOG), must_open, must_see, version)

    assert why in found if why else found is None


@given(st.integers(0, LOG.rindex(".")))
def test_a_log_that_was_cut_short_shows_nothing(length):
    assert canary.parse(LOG[:length]) is None


@given(st.dictionaries(st.text(), st.text()), st.lists(st.text()), st.integers(0, 2**64 - 1))
def test_a_grant_reads_back_as_it_was_encoded(variables, names, number):
    container = field(1, *(field(1, key) + field(2, value) for key, value in variables.items()))
    container += field(5, *(field(1, name) for name in names))

    grant = grants.parse(field(1, container))

    assert (grant.variables, list(grant.cdi_devices)) == (variables, names)
    assert grpc.number(container + field(300, number), 300) == number


@pytest.mark.parametrize(
    ("wanted", "configured", "can_wait"),
    [
        ("A=1 DP_DISABLE_HEALTHCHECKS=13,162 DP_ENABLE_HEALTHCHECKS=48,167", set(), True),
        ("A=1 DP_DISABLE_HEALTHCHECKS=13 DP_ENABLE_HEALTHCHECKS=48,167", {167}, False),
        ("A=1 DP_DISABLE_HEALTHCHECKS=13,48 DP_ENABLE_HEALTHCHECKS=", set(), False),
        ("A=2 DP_DISABLE_HEALTHCHECKS=13 DP_ENABLE_HEALTHCHECKS=48", set(), False),
    ],
)
def test_only_xids_that_a_release_has_added_wait_for_the_plugins_next_start(wanted, configured, can_wait):
    in_force = "A=1 DP_DISABLE_HEALTHCHECKS=13 DP_ENABLE_HEALTHCHECKS=48"

    assert only_adds_xids(in_force, wanted, configured) is can_wait
