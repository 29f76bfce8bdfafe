"""What the steps that bring a runfile, sysexts or AKS's driver do when their source fails them."""

import os

import pytest

from nodeagent.azure import aks_cache
from nodeagent.model import paths
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.facts import Driver, KernelModule
from nodeagent.nvidia.driver import aks_bake, baked, driverfiles, runfile
from nodeagent.nvidia.driver.packages import toolchain
from nodeagent.nvidia.driver.sysexts.sysext_images import Source
from nodeagent.nvidia.driver.users import DriverUsers
from nodeagent.nvidia.host import Host
from nodeagent.system import disk, kernel, programs
from nodeagent.system.units import jobs
from tests.hosts import VERSION, add_library
from tests.machines import A10, H100, machine, planned, write_tree

RTX_PRO = "Standard_NC128ds_xl_RTXPRO6000BSE_v6"


def vgpu(system="ubuntu-24.04"):
    return machine(A10, subsystem=0x14BF, os=system)


def steps(facts, settings=None):
    return {step.id: step for step in planned(facts, settings).steps}


def runfile_from(url):
    return steps(vgpu(), {"sources": {"runfiles": [{"version": 580, "url": url}]}})["driver-runfile"]


def failure_of(step):
    with pytest.raises(Failure) as caught:
        step.apply(Host())
    return caught.value.cause.code, caught.value.message


@pytest.fixture(autouse=True)
def removals(monkeypatch, tmp_path):
    """A host with no driver, on which nothing can be run. Gives a list of the removals of AKS's driver."""
    removals = []
    for name in ("STATE", "DOWNLOADS", "SYSEXTS"):
        monkeypatch.setattr(paths, name, tmp_path / name)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(runfile, "work_directory", lambda: tmp_path / "work")
    monkeypatch.setattr(driverfiles, "find_driver", Driver)
    monkeypatch.setattr(driverfiles, "library", lambda root=None: None)
    monkeypatch.setattr(kernel, "has_loaded", lambda name: False)
    monkeypatch.setattr(toolchain, "missing_tools", lambda kernel: [])
    monkeypatch.setattr(disk, "require", lambda room: None)
    monkeypatch.setattr(baked, "remove", removals.append)
    monkeypatch.setattr(jobs, "adopt", lambda *_: None)
    monkeypatch.setattr(jobs, "run", lambda *_: programs.Result(True, "", ""))
    return removals


@pytest.mark.parametrize(
    ("facts", "settings", "source", "version"),
    [
        (machine(os="rhel-9", gpus=None), {"sku": RTX_PRO}, "runfile", "595"),
        (vgpu("azurelinux-3"), {}, "packages", "580"),
    ],
)
def test_grid_from_any_source_needs_a_licence_and_loads_without_the_agent(facts, settings, source, version):
    plan = planned(facts, settings)
    by_id = {step.id: step for step in plan.steps}

    assert (plan.driver.flavor, plan.driver.source, plan.driver.version) == ("grid", source, version)
    assert ("licence" in by_id, by_id["kernel-modules"].at_boot) == (True, True)


def test_a_local_runfile_that_is_not_there_is_named(tmp_path):
    assert failure_of(runfile_from(f"file:{tmp_path}/x")) == (227, f"there is no {tmp_path}/x")


@pytest.mark.parametrize("complaint", ["Error in check sums 1 2", "Error in MD5 checksums: 1 is not 2"])
def test_a_truncated_or_corrupt_runfile_is_a_failed_download_and_is_fetched_again(
    web, monkeypatch, complaint
):
    def installer(name, commands, *_):
        with open(commands[0][1]) as file:
            is_whole = file.read() == "whole"
        return programs.Result(is_whole, "", "" if is_whole else complaint)

    monkeypatch.setattr(jobs, "run", installer)
    web.answers = [(200, b"wh"), (200, b"whole")]
    step = runfile_from(f"{web.url}/grid.run")

    assert failure_of(step) == (83, f"{web.url}/grid.run is corrupt: {complaint}")

    step.apply(Host())


def test_a_baked_driver_that_is_in_use_is_not_removed_for_a_runfile(monkeypatch, tmp_path, removals):
    def busy(*_):
        raise Failure(Cause.GPUS_BUSY, "the driver is used by training.service")

    monkeypatch.setattr(kernel, "has_loaded", lambda name: True)
    monkeypatch.setattr(DriverUsers, "unload", busy)
    write_tree(tmp_path, {"grid.run": ""})

    assert failure_of(runfile_from(f"file:{tmp_path}/grid.run"))[0] == 18
    assert removals == []


def test_offline_lists_every_missing_sysext_and_asks_no_registry(monkeypatch):
    monkeypatch.setattr(Source, "fetch", lambda *_: pytest.fail("the registry was asked"))
    monkeypatch.setattr(Source, "local", lambda *_: None)
    monkeypatch.setattr(programs, "find", lambda name: None)
    step = steps(machine(H100, switches=4, os="acl"), {"sources": {"offline": True}})["driver-sysexts"]

    code, message = failure_of(step)

    assert code == 227
    assert "nvidia-driver-cuda-open, nvidia-container-toolkit, nvidia-fabric-manager" in message


@pytest.mark.parametrize(
    ("has_module", "libraries", "counts"),
    [(True, "usr/bin/lib64/lib64", True), (True, "opt/parked", False), (False, "opt/parked", False)],
)
def test_a_marker_whose_driver_is_parked_elsewhere_counts_for_nothing(
    tmp_path, has_module, libraries, counts
):
    write_tree(tmp_path, {aks_bake.MARKER.lstrip("/"): f"driver_version={VERSION}\n"})
    add_library(tmp_path, libraries)
    module = KernelModule(VERSION, "open") if has_module else None

    assert aks_bake.module(Driver(on_disk=module), tmp_path) == (module if counts else None)


def test_an_aks_node_with_no_driver_builds_the_one_in_its_cached_image(monkeypatch):
    step = steps(machine(H100), {"aks": {"enabled": True}})["aks-gpu-driver"]
    exists = os.path.exists
    monkeypatch.setattr(os.path, "exists", lambda path: str(path).endswith("/build") or exists(path))
    monkeypatch.setattr(programs, "find", lambda name: f"/usr/sbin/{name}")
    monkeypatch.setattr(baked, "is_in_the_way", lambda: False)
    monkeypatch.setattr(aks_cache, "cached_versions", lambda: {VERSION: "sha256:1"})

    assert step.has_work()
