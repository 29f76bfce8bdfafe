"""Azure Container Linux's SELinux policy denies `systemctl reset-failed`, also to root."""

from nodeagent.model.errors import Cause

POLICY = """<busconfig><policy context="mandatory">
  <deny send_interface="org.freedesktop.systemd1.Manager" send_member="ResetFailedUnit"/>
</policy></busconfig>
"""
JOB_DROP_IN = "/etc/systemd/system/nodeagent-sysext.service.d/fail.conf"


def test_failed_jobs_and_units_are_reported_and_run_again_where_reset_failed_is_denied(boot):
    node = boot(os="acl", kubernetes=False)
    node.write("/etc/dbus-1/system.d/deny-reset-failed.conf", POLICY)
    node.write(JOB_DROP_IN, "[Service]\nExecStartPre=sh -c 'echo the merge is broken; exit 1'\n")
    node.run("systemctl reload dbus && systemctl daemon-reload")
    manager = "org.freedesktop.systemd1 /org/freedesktop/systemd1 org.freedesktop.systemd1.Manager"
    assert "denied" in node.out(f"busctl call {manager} ResetFailedUnit s dbus.service 2>&1").lower()

    assert "the merge is broken" in node.refused(code=Cause.SYSEXT_MERGE_FAILED.code)

    node.run(f"rm {JOB_DROP_IN} && systemctl daemon-reload")
    node.fault("fabricmanager")
    assert node.start(code=Cause.FABRIC_MANAGER_FAILED.code)["error"]["name"] == "fabric-manager-failed"
    node.run("systemctl stop nodeagent; systemctl is-failed nvidia-fabricmanager")

    node.lift("fabricmanager")
    node.start()
    assert node.show("nvidia-fabricmanager", "ActiveState") == "active"
