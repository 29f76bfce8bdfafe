"""The extra drivers, and DCGM."""

from tests.scenarios.operator import NC_H100, PLUGIN_UNIT, T4

ON = {"enabled": True}
FLAGS = "/run/nvidia/driver/.additional-drivers-flags"
EXPORTER = "nvidia-dcgm-exporter"
SCRAPE = "busybox wget -qO- http://127.0.0.1:19400/metrics"


def test_the_plugin_is_held_until_every_extra_driver_is_loaded(boot):
    node = boot(NC_H100, baked=True)
    node.fault("modprobe", "nvidia_peermem")

    why = node.refused({"gds": ON, "gdrcopy": ON, "driver": {"rdma": ON}}, code=84)

    assert "GPUDirect RDMA lacks nvidia_peermem: modprobe: ERROR" in why
    assert ("gdrdrv" in why, node.calls(PLUGIN_UNIT)) == (False, [])
    node.lift("modprobe")
    node.start()
    assert {"NVIDIA_GDS=enabled", "NVIDIA_GDRCOPY=enabled"} <= set(node.run_gpu_pod().split())

    node.start({"gdrcopy": ON}, "--wait=driver")
    node.reboot()
    node.becomes("ready")
    assert node.read(FLAGS) == "GDRCOPY_ENABLED: true\nGDS_ENABLED: false\nGPU_DIRECT_RDMA_ENABLED: false\n"
    assert {"gdrdrv", "nvidia_fs"} & set(node.out("ls /sys/module").split()) == {"gdrdrv"}


def test_gpudirect_storage_and_imex_come_from_dnf_too(boot):
    node = boot(NC_H100, os="rhel-9", kubernetes=False)

    node.start({"gds": ON, "imex": ON | {"nodes": ["192.0.2.10"]}})

    node.run("test -d /sys/module/nvidia_fs && systemctl is-active nvidia-imex")


def test_dcgm_only_warns_when_it_fails_and_goes_when_it_is_turned_off(boot):
    node = boot(T4, baked=True)
    node.fault("dcgm-exporter")

    assert node.start({"dcgm": ON})["state"] == "ready"
    node.until("nodeagent status | grep 'warning: E229'")
    assert node.status()["state"] == "ready"
    node.lift("dcgm-exporter")

    node.start()
    assert "DCGM_FI_DEV_GPU_UTIL" in node.until(SCRAPE).stdout
    node.until("! nodeagent status | grep warning")

    node.start({})
    node.until(f"! systemctl is-active {EXPORTER} nvidia-dcgm")
    assert node.out(f"systemctl is-enabled {EXPORTER} nvidia-dcgm").split() == ["disabled", "disabled"]
