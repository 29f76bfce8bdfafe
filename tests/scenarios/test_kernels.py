"""Precompiled modules, Secure Boot, and the next kernel."""

from tests.scenarios.operator import T4

NEXT = "99.0.0-lab"


def add_kernel(node, name=NEXT):
    node.run(f"mkdir /lib/modules/{name}; cp /lib/modules/$(uname -r)/modules.builtin* /lib/modules/{name}")
    node.run(f"touch /lib/modules/{name}/modules.order; depmod {name}")


def test_with_secure_boot_ubuntus_signed_modules_are_used_and_nothing_is_compiled(boot):
    node = boot(precompiled=True, secure_boot=True)

    assert node.start()["state"] == "ready"

    assert (node.calls("dkms"), node.version_of("dkms")) == ([], "")
    assert "nvidia-fabricmanager-580" in node.out("apt-mark showhold")


def an_outdated_signed_module_asks_for_a_newer_kernel(node):
    sources = "/etc/apt/sources.list.d"
    node.run(f"cd {sources}; sed 's|/distribution /|/precompiled-outdated /|' distribution.list > old.list")

    error = node.preflight_error()

    assert error["code"] == 10
    assert "needs driver 580.126.20" in error["message"]
    node.run(f"rm {sources}/old.list")


def test_secure_boot_with_no_signed_module_stops_before_building(boot):
    node = boot(T4, secure_boot=True, kubernetes=False)
    an_outdated_signed_module_asks_for_a_newer_kernel(node)

    assert "Secure Boot is on" in node.refused(code=46)

    assert node.calls("postinst") == []
    assert "Key was rejected" in node.refused({"driver": {"build": "dkms"}}, code=84)


def the_module_is_built_for_a_pending_kernel_before_the_reboot(node):
    add_kernel(node)
    assert node.run("nodeagent preflight --next-boot", check=False).returncode == 10

    node.start()

    assert node.until("nodeagent preflight --next-boot")


def a_pending_kernel_that_can_get_no_module_is_a_warning_on_a_ready_node(node):
    add_kernel(node, "99.1.0-lab")

    assert node.start()["state"] == "ready"

    node.until("nodeagent status | grep '^warning: E10 .*99.1.0-lab.*may not survive a reboot'")
    assert node.status()["state"] == "ready"


def test_a_pending_kernel_gets_a_module_or_a_warning(boot):
    node = boot(T4, baked=True)
    node.start()
    node.until_status(lambda status: all(step["state"] == "done" for step in status["steps"]))

    the_module_is_built_for_a_pending_kernel_before_the_reboot(node)
    a_pending_kernel_that_can_get_no_module_is_a_warning_on_a_ready_node(node)
