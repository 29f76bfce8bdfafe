"""What `preflight` foresees, and what the steps then say, however a site has set containerd up."""

import os
from dataclasses import replace
from types import SimpleNamespace

import pytest

from nodeagent.allocators import foreign
from nodeagent.allocators.injection import foresight
from nodeagent.allocators.injection.fit import InjectionFits
from nodeagent.allocators.injection.isolation import GpusIsolated
from nodeagent.allocators.injection.runtime import ContainerdRuntime
from nodeagent.allocators.injection.strategy import Wishes
from nodeagent.engine.step import Drifted, Fine
from nodeagent.kube import canary, cri, grpc, kubelet
from nodeagent.kube.distributions.standard import STANDARD
from nodeagent.kube.grants import Grant
from nodeagent.kube.kubelet_startup import Startup
from nodeagent.kube.plugins import DEVICE_PLUGIN
from nodeagent.kube.runtimes import containerd, containerd_change, containerd_edits
from nodeagent.model.errors import Cause, Failure
from nodeagent.nvidia.container import toolkit
from nodeagent.nvidia.host import Host
from nodeagent.system import programs
from nodeagent.system.stored import records, state, store
from nodeagent.system.units import systemd, unit_commands
from nodeagent.system.units.machines import HOST
from nodeagent.system.units.unit_commands import Command

CDI = Wishes(plugin=DEVICE_PLUGIN, strategy="cdi-cri", may_edit=True)
ENVVAR = replace(CDI, strategy="envvar")
SOCKET = "/run/containerd/containerd.sock"
GONE = "/nonexistent/nvidia-container-runtime"
IGNORES_THE_VARIABLE = f"{toolkit.ACCEPT_VARIABLE} = false\n"


class Site:
    """containerd's files and programs in a directory. It also stands for the kubelet that runs."""

    def __init__(self, root):
        self.root = root
        self.startup = Startup(STANDARD, "kubelet.service", [f"--container-runtime-endpoint={SOCKET}"], None)
        self.machine = HOST
        self.plugin_flags = []
        self.grant = Grant(cdi_devices=("nvidia.com/gpu=0",))
        self.replaced_default = None
        self.program("bin/containerd", "echo containerd v2.1.9")
        self.program("bin/runc")
        self.program("bin/nvidia-container-runtime")
        self.configure()

    def program(self, name, script=""):
        path = self.root / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return str(path)

    def configure(self, default="runc", toolkit_settings="", **options):
        """`options` has the options of each of containerd's runtimes, as TOML."""
        lines = ["version = 2", '[plugins."io.containerd.grpc.v1.cri".containerd]']
        lines.append(f'default_runtime_name = "{default}"')
        for name, text in ({"runc": ""} | options).items():
            lines.append(f"runtimes.{name}.options = {{ {text.replace('ROOT', str(self.root))} }}")
        (self.root / "config.toml").write_text("\n".join(lines))
        (self.root / "toolkit.toml").write_text(toolkit_settings)

    def command_of(self, unit):
        if unit != containerd.UNIT:
            return Command(["nvidia-device-plugin", *self.plugin_flags], {})
        words = [f"{self.root}/bin/containerd", f"--config={self.root}/config.toml"]
        return Command(words, {"PATH": f"{self.root}/bin"})

    def runtime(self, *_):
        handlers = containerd.configuration().runtimes()
        return cri.Runtime(self.startup.socket, HOST, 0, cri.CONTAINERD, "2.1.9", handlers, None)

    def sample_grant(self):
        return "GPU-0", self.grant

    def nvidia_sockets(self):
        return []


@pytest.fixture
def site(tmp_path, monkeypatch):
    site = Site(tmp_path)

    def no_change(*_, **__):
        pytest.fail("the node was about to be changed")

    def no_container(*_):
        raise canary.CannotRun("there is no image")

    def recorded():
        return SimpleNamespace(allocator=None, replaced_default=site.replaced_default)

    for module, name, fake in [
        (programs, "PATH", f"{tmp_path}/bin"),
        (toolkit, "CONFIG", f"{tmp_path}/toolkit.toml"),
        (unit_commands, "of", site.command_of),
        (systemd, "unit", lambda name: systemd.Unit(name, True, "active", "running", False)),
        (containerd, "started_after", lambda _: True),
        (containerd, "why_no_restart", lambda has_pods: None),
        (kubelet, "find", lambda: site),
        (kubelet, "startup", lambda: site.startup),
        (grpc, "listener", lambda _: None),
        (cri, "ask", site.runtime),
        (cri, "load_error", lambda *_: None),
        (canary, "look", no_container),
        (store, "read", lambda *_: None),
        (records, "pause", lambda: None),
        (state, "load", recorded),
        (state, "is_unfinished", lambda _: False),
        (state, "update", no_change),
        (containerd_edits, "is_open", lambda: False),
        (containerd_change, "edit", no_change),
        (containerd_change, "make_effective", no_change),
    ]:
        monkeypatch.setattr(module, name, fake)
    return site


def bring_up(wishes):
    """Runs the two steps that judge the settings, and returns the last verdict."""
    step = ContainerdRuntime(wishes=wishes)
    if isinstance(step.check(Host()), Drifted):
        step.apply(Host())
    return InjectionFits(wishes=wishes).check(Host())


@pytest.mark.parametrize("judge", [foresight.runtime_outlook, bring_up])
@pytest.mark.parametrize(
    ("wishes", "settings", "words"),
    [
        (ENVVAR, {"toolkit_settings": IGNORES_THE_VARIABLE}, "envvar-when-unprivileged to false"),
        (ENVVAR, {"toolkit_settings": "[nvidia-container-runtime\n"}, "cannot read .*toolkit.toml"),
        (ENVVAR, {"nvidia": f'BinaryName = "{GONE}"'}, f"runc stays .* {GONE} fails"),
        (
            ENVVAR,
            {"nvidia": 'BinaryName = "nvidia-container-runtime", SystemdCgroup = true'},
            "differs from runc in SystemdCgroup",
        ),
        (ENVVAR, {"runc": 'BinaryName = "ROOT/opt/runc"'}, "nvidia-container-runtime.runtimes"),
        (ENVVAR, {"runc": 'BinaryName = "ROOT/opt/crun"'}, "deviceListStrategy to cdi-cri"),
        (CDI, {"default": "nvidia", "nvidia": f'BinaryName = "{GONE}"'}, f"{GONE} does not exist"),
    ],
)
def test_a_runtime_that_would_serve_no_pod_is_refused_with_no_change(site, judge, wishes, settings, words):
    site.program("opt/runc")
    site.program("opt/crun")
    site.configure(**settings)

    with pytest.raises(Failure, match=words) as raised:
        judge(wishes)

    assert (raised.value.cause.code, raised.value.severity) == (94, "error")


@pytest.mark.parametrize(
    ("module", "name", "answer", "cause", "words"),
    [
        (containerd, "why_invalid", "line 3 is no TOML", Cause.CONTAINERD_FAILED, "line 3 is no TOML"),
        (cri, "load_error", "a bad option", Cause.CONTAINERD_FAILED, "its CRI plugin: a bad option"),
        (containerd, "started_after", False, Cause.RESTART_OWED, "has changed since containerd started"),
        (containerd, "why_no_restart", "it would end all pods", Cause.RESTART_OWED, "left to you: it would"),
    ],
)
def test_preflight_foresees_what_would_stop_the_edit(site, monkeypatch, module, name, answer, cause, words):
    monkeypatch.setattr(module, name, lambda *_, **__: answer)

    with pytest.raises(Failure, match=words) as raised:
        foresight.runtime_outlook(ENVVAR)

    assert raised.value.cause is cause


def test_preflight_foresees_a_containerd_that_serves_no_kubelet(site):
    (site.root / "config.toml").write_text('version = 2\ndisabled_plugins = ["io.containerd.grpc.v1.cri"]\n')

    with pytest.raises(Failure, match="disabled_plugins"):
        foresight.runtime_outlook(CDI)


def test_preflight_tells_a_runtime_that_is_down_from_one_that_it_may_not_ask(site, monkeypatch):
    left_alone = replace(CDI, may_edit=False)
    monkeypatch.setattr(cri, "ask", lambda *_: None)

    monkeypatch.setattr(os, "geteuid", lambda: 0)
    assert "is judged once it runs" in foresight.runtime_outlook(left_alone)

    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    with pytest.raises(Failure) as raised:
        foresight.runtime_outlook(left_alone)
    assert (raised.value.cause, raised.value.severity) == (Cause.NOT_ROOT, "warning")


def test_a_default_of_the_sites_own_serves_through_cdi(site):
    site.configure(runc=f'BinaryName = "{site.program("opt/crun")}"')

    assert "through CDI" in foresight.runtime_outlook(CDI)
    assert "through CDI" in bring_up(CDI).message


def test_nvidias_runtime_that_the_site_made_the_default_is_kept_and_its_hole_reported_until_closed(site):
    chosen = {"default": "nvidia", "nvidia": 'BinaryName = "ROOT/bin/nvidia-container-runtime"'}
    site.configure(**chosen)

    assert "through NVIDIA's runtime" in bring_up(ENVVAR).message
    assert "through CDI" in bring_up(CDI).message
    warning = GpusIsolated(wishes=CDI).check(Host()).then
    assert (warning.cause.code, warning.severity) == (94, "warning")
    assert toolkit.ACCEPT_VARIABLE in warning.message
    with pytest.raises(Failure) as foreseen:
        foresight.runtime_outlook(CDI)
    assert foreseen.value.message == warning.message

    site.configure(**chosen, toolkit_settings=IGNORES_THE_VARIABLE)
    assert isinstance(GpusIsolated(wishes=CDI).check(Host()), Fine)
    assert "through CDI" in foresight.runtime_outlook(CDI)


@pytest.mark.parametrize(("devices", "is_isolated"), [({"/dev/nvidia0"}, False), (set(), True)])
def test_a_test_container_outranks_the_settings_on_whether_gpus_are_exposed(
    site, monkeypatch, devices, is_isolated
):
    site.configure(default="nvidia", nvidia='BinaryName = "ROOT/bin/nvidia-container-runtime"')
    monkeypatch.setattr(canary, "look", lambda *_: canary.Sight(frozenset(devices), frozenset(), frozenset()))

    verdict = GpusIsolated(wishes=CDI).check(Host())

    assert isinstance(verdict, Fine) == is_isolated


@pytest.mark.parametrize(
    ("plugin", "words"),
    [(DEVICE_PLUGIN, "remove --device-list-strategy"), (None, "give it the strategy cdi-cri")],
)
def test_the_agents_default_stays_while_the_plugin_that_runs_needs_it(site, monkeypatch, plugin, words):
    site.configure(default="nvidia", nvidia='BinaryName = "nvidia-container-runtime"')
    site.replaced_default = "runc"
    site.grant = Grant(variables={"NVIDIA_VISIBLE_DEVICES": "GPU-0"})
    monkeypatch.setattr(foreign, "plugin_lacks_cdi", lambda _: True)

    warning = GpusIsolated(wishes=replace(CDI, plugin=plugin)).check(Host()).then

    assert (warning.severity, words in warning.message) == ("warning", True)


def test_settings_do_not_refuse_a_strategy_that_a_flag_of_the_sites_outranks(site):
    site.configure(
        default="nvidia",
        nvidia='BinaryName = "ROOT/bin/nvidia-container-runtime"',
        toolkit_settings=IGNORES_THE_VARIABLE,
    )
    with pytest.raises(Failure, match=toolkit.ACCEPT_VARIABLE):
        bring_up(ENVVAR)

    site.plugin_flags = ["--device-list-strategy=cdi-cri"]

    assert isinstance(bring_up(ENVVAR), Fine)


def test_a_runtime_class_needs_an_edit_also_where_cdi_is_on(site):
    verdict = ContainerdRuntime(wishes=replace(CDI, runtime_class=True)).check(Host())

    assert verdict == Drifted("there is no runtime for the RuntimeClass nvidia")


def test_the_containerd_that_the_unit_runs_is_the_one_whose_release_counts(site, monkeypatch):
    site.program("local/containerd", "echo containerd v1.7.24")
    monkeypatch.setattr(programs, "PATH", f"{site.root}/local:{site.root}/bin")

    assert ContainerdRuntime(wishes=CDI).check(Host()).seen.containerd_version == "2.1.9"


def test_the_endpoint_in_kubelets_own_file_decides_which_containerd_is_judged(site):
    (site.root / "kubelet.yaml").write_text("containerRuntimeEndpoint: unix:///nonexistent/other.sock\n")
    site.startup = replace(site.startup, flags=[f"--config={site.root}/kubelet.yaml"])

    verdict = ContainerdRuntime(wishes=ENVVAR).check(Host())

    assert verdict == Fine("kubelet's runtime is on /nonexistent/other.sock, so nothing is configured")
