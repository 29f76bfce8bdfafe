"""Which repositories, and which proxy, the agent takes over from the host."""

import pytest

from nodeagent.model.errors import Cause
from nodeagent.system import programs
from nodeagent.system.packages import apt, dnf
from nodeagent.system.web import http, proxy
from tests.machines import T4, machine, planned, write_tree

CORE = "datacenter-gpu-manager-4-core"
REPOSITORIES = """[base]
baseurl=https://base.example/azl3
[cuda-azl3-x86_64]
baseurl=https://nvidia.example/compute/cuda/repos/azl3/x86_64
"""
LOCAL, REMOTE = "deb file:/srv/archive ./", "deb https://archive.example stable main"
MIRROR = "https://mirror.example/cuda"


@pytest.fixture(autouse=True)
def programs_print(monkeypatch):
    """No program runs. Each prints the text that this is given."""

    def programs_print(text):
        monkeypatch.setattr(programs, "run", lambda *_, **__: programs.Result(True, text, ""))

    programs_print("")
    return programs_print


@pytest.fixture(autouse=True)
def _host_sources(monkeypatch, tmp_path):
    write_tree(tmp_path, {"host.repo": REPOSITORIES})
    monkeypatch.setattr(dnf, "Path", lambda _: tmp_path)
    monkeypatch.setattr(apt, "_host_sources", lambda: {tmp_path / "host.list": f"{LOCAL}\n{REMOTE}\n"})
    monkeypatch.setattr(apt, "cached", lambda suffix: [])
    for module in (apt, dnf):
        monkeypatch.setattr(module, "fetch_key", lambda repository: b"key")


def sources(manager):
    with manager.rehearsal() as scratch:
        assert scratch.update() is None
        return "\n".join(path.read_text() for path in (scratch.home / "sources").iterdir())


def steps(system, settings):
    return {step.id: step for step in planned(machine(T4, os=system), settings).steps}


@pytest.mark.parametrize("offline", [True, False])
def test_offline_uses_the_named_mirror_and_never_the_hosts_remote_sources(offline):
    settings = {"sources": {"offline": offline, "apt": {"nvidia": {"url": MIRROR}}}}

    text = sources(steps("ubuntu-24.04", settings)["driver-packages"].manager)

    assert (MIRROR in text, LOCAL in text, REMOTE in text) == (True, True, not offline)


def test_azure_linux_takes_only_dcgm_from_nvidias_repository():
    plan = steps("azurelinux-3", {"dcgm": {"enabled": True}})

    for_driver, for_dcgm = sources(plan["driver-packages"].manager), sources(plan["dcgm"].packages.manager)

    assert ("base.example" in for_driver, "nvidia.example" in for_driver) == (True, False)
    base, _, cuda = for_dcgm.partition("[cuda-azl3-x86_64]")
    assert f"includepkgs={CORE} datacenter-gpu-manager-4-proprietary\n" in cuda
    assert "includepkgs" not in base


def test_dnf_reads_the_exporters_version_of_dcgm_from_the_repository(programs_print):
    manager = steps("azurelinux-3", {})["driver-packages"].manager
    programs_print(f"/bin/sh\n{CORE} = 1:4.5.3-1\nglibc >= 2.38-1\n")

    assert manager.exact_requirements("dcgm-exporter", "4.8.2-1") == {CORE: "4.5.3-1"}


def test_a_download_goes_through_apts_proxy(web, monkeypatch, programs_print):
    for name in (*proxy.VARIABLES, "all_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    monkeypatch.setattr(programs, "find", lambda name: f"/usr/bin/{name}")
    programs_print(f'Acquire::http::Proxy "{web.url}";\n')
    web.answers = [(200, b"")]

    with http.opened(f"{web.url}/v2/", Cause.SYSEXT_FETCH_FAILED):
        pass

    assert [path for path, _ in web.requests] == [f"{web.url}/v2/"]  # Only a proxy is told the host.
