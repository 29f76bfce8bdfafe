"""GRID from Azure's runfile."""

import json

from tests.scenarios.operator import A10, T4
from tests.scenarios.test_package_obstacles import BUILT_WITH_GCC_12


def a_baked_runfile_needs_no_download_and_a_vgpu_without_a_licence_is_not_ready(node):
    node.write("/root/impatient.json", json.dumps({"timeouts": {"licenceSeconds": 1}}))
    status_meanwhile = "read first_line; nodeagent status -o json; cat >&2"
    said = node.out(f"nodeagent bake --sku {A10} --config /root/impatient.json 2>&1 | ({status_meanwhile})")
    assert json.loads(said)["state"] == "stopped"
    node.fault("download")
    node.fault("unlicensed")

    node.run("lab gpus 1")
    node.reboot()

    result = node.run("nodeagent wait --for driver --timeout 60", check=False)
    assert (result.returncode, "has no licence" in result.stderr) == (81, True), result.stderr
    node.lift("unlicensed")
    assert node.becomes("ready")["versions"]["driver"] == "580.178.04"


def the_licence_keeps_being_checked(node):
    node.fault("unlicensed")

    node.run("sleep 0.5")
    node.refused(code=81)

    node.lift("unlicensed")
    node.run("rm /etc/nodeagent/config.json")


def the_vgpu_comes_back_after_a_reboot_even_without_the_agent(node):
    node.reboot()
    node.run("nodeagent wait --for ready --timeout 90")
    assert "GPU 0" in node.run_gpu_pod()
    assert node.is_fit()  # It tells nothing of its links or clocks, and has no InfiniBand.

    node.until_status(lambda now: all(step["state"] == "done" for step in now["steps"]))
    node.run("apt-get remove --yes nodeagent && systemctl enable nvidia-device-plugin")
    node.reboot()

    node.run("systemctl is-system-running --wait", check=False)
    assert node.out("systemctl is-active nvidia-gridd nvidia-persistenced").split() == ["active"] * 2
    node.run("! flock --nonblock /run/lab/driver/licence true")  # nvidia-gridd holds it once it is licensed.


def test_a_runfile_brings_a_vgpu_that_stays_licensed(boot):
    node = boot(A10, gpus=0)

    a_baked_runfile_needs_no_download_and_a_vgpu_without_a_licence_is_not_ready(node)
    the_licence_keeps_being_checked(node)
    the_vgpu_comes_back_after_a_reboot_even_without_the_agent(node)


def test_a_cuda_driver_stays_until_it_is_idle_and_grid_is_built_with_the_kernels_compiler(boot):
    node = boot(T4, os="ubuntu-22.04", preinstalled="proprietary", kubernetes=False)
    node.write(f"/boot/config-{node.out('uname -r')}", BUILT_WITH_GCC_12)
    node.run("mount -t tmpfs -o noexec tmpfs /tmp")
    old = node.out("cat /sys/module/nvidia/version")
    node.run("nvidia-modprobe -c 255; systemd-run -q -u training sh -c 'exec sleep 600 < /dev/nvidiactl'")

    assert "training.service" in node.refused({"driver": {"flavor": "grid"}}, code=18)
    assert node.out("cat /sys/module/nvidia/version; modinfo -F version nvidia").split() == [old, old]

    node.run("systemctl stop training")
    assert node.start()["versions"]["driver"] == "580.178.04"
    assert node.version_of("gcc-12")
