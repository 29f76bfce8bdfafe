"""A ready node is broken in many ways. Each time, the verdict must agree with what a new pod gets."""

import time
from dataclasses import dataclass

import pytest

from tests.scenarios import workload
from tests.scenarios.operator import H100, PLUGIN_UNIT, T4

LIMIT = 30  # Seconds, from docs/reference/readiness.md.
EXPIRY = LIMIT + 3  # A status is valid for the whole limit, and must then be read once more.
POD_SECONDS = 60  # For a pod that should work.
HANG_SECONDS = 5  # A pod that should not work, and has not ended by then, counts as hung.
LIBRARIES = "/usr/lib/x86_64-linux-gnu"
SOCKET = "/var/lib/kubelet/device-plugins/nvidia-gpu.sock"
DROP_IN = f"/etc/systemd/system/{PLUGIN_UNIT}.service.d/90-nodeagent.conf"
PLUGIN_SPEC = "/var/run/cdi/k8s.device-plugin.nvidia.com-gpu.json"
TYPO = "/etc/nodeagent/config.d/90-typo.json"
STATE = "/var/lib/nodeagent/state.json"
FABRIC = "nvidia-fabricmanager"
CLEAR = "nodeagent resume --clear-faults"
# The old socket and the old status both outlast a restart for a moment, so neither shows a repair.
SAW_KUBELET = (
    'grep -F "kubelet (pid $(systemctl show --value -p MainPID kubelet))" /run/nodeagent/status.json'
)
DCGM = {"dcgm": {"enabled": True}}


def is_ready(status):
    return status["state"] == "ready"


def has_error(name, words=""):
    def holds(status):
        error = status["error"] or {}
        return not is_ready(status) and error.get("name") == name and words in error["message"]

    return holds


def recovers(node, limit):
    node.until_status(is_ready, limit)
    assert (pod := workload.outcome(node, POD_SECONDS)).startswith("works"), f"ready, but a pod {pod}"


@dataclass
class Break:
    name: str
    harm: str
    undo: str = "true"
    limit: float = LIMIT


@dataclass
class Harmless(Break):
    """Pods go on working, so the node stays ready."""

    def judge(self, node, before):
        assert (pod := workload.outcome(node, POD_SECONDS)).startswith("works"), f"a pod {pod}"
        assert node.status()["conditions"][0] == before["conditions"][0]


@dataclass(kw_only=True)
class Warned(Break):
    """The agent cannot undo the harm, and pods do not need it to."""

    code: int

    def judge(self, node, before):
        def warns(status):
            return is_ready(status) and any(line.startswith(f"E{self.code} ") for line in status["warnings"])

        node.until_status(warns, self.limit)
        assert (pod := workload.outcome(node, POD_SECONDS)).startswith("works"), f"a pod {pod}"


@dataclass(kw_only=True)
class Repaired(Break):
    """The agent undoes the harm by itself."""

    proof: str

    def judge(self, node, before):
        node.until(self.proof, self.limit)


@dataclass(kw_only=True)
class Reported(Break):
    """No pod works, and the agent says why."""

    error: str
    words: str = ""

    def judge(self, node, before):
        deadline = time.monotonic() + self.limit
        node.until_status(has_error(self.error, self.words), self.limit)
        # Where the agent itself keeps pods away, it takes a second look first.
        while (pod := workload.outcome(node, HANG_SECONDS)).startswith("works"):
            assert time.monotonic() < deadline, f"not ready, but a pod {pod}"
        assert not is_ready(node.status())


@dataclass(kw_only=True)
class BadGpu(Break):
    """The agent names the fault, and no pod is given that GPU."""

    error: str
    index: int

    def judge(self, node, before):
        node.until_status(has_error(self.error, f"000{self.index + 1}:00:00.0"), self.limit)
        status = node.until_status(lambda now: (now["gpus"]["advertised"] or 0) < 8, self.limit)
        assert (pod := workload.outcome(node, POD_SECONDS, gpus=8)).startswith("fails"), f"a pod {pod}"
        if offered := status["gpus"]["advertised"]:
            verdict, *given = workload.outcome(node, POD_SECONDS, gpus=offered).split()
            assert (verdict, f"/dev/nvidia{self.index}" in given) == ("works:", False)


@dataclass(kw_only=True)
class Blinding(Break):
    """The agent cannot vouch for the node, and says so. Its own trouble takes no GPU from pods."""

    error: str

    def judge(self, node, before):
        node.until_status(lambda now: not is_ready(now), self.limit)
        node.until_status(has_error(self.error))
        assert (pod := workload.outcome(node, POD_SECONDS)).startswith("works"), f"a pod {pod}"


def signal(unit, name):
    return f"systemctl kill --kill-whom=main -s {name} {unit}"


def is_running(unit):
    return f"grep 'State:.[SR]' /proc/$(systemctl show --value -p MainPID {unit})/status"


def moved(path):
    """The harm, and how it ends."""
    return f"f=$(echo {path}); echo $f > /root/from; mv $f /root/moved", "mv /root/moved $(cat /root/from)"


SURVIVED = [
    Harmless("an application's Xid", "lab xid 13"),
    Harmless("an Xid that needs no action", "lab xid 63 2"),
    Harmless(
        "a typo in the configuration",
        f"""echo '{{"mig": {{"profle": "1g.10gb"}}}}' > {TYPO}; systemctl reload nodeagent""",
        f"rm {TYPO}; systemctl reload nodeagent",
    ),
    Harmless("no IMDS", "lab fault imds down", "lab lift imds"),
    Harmless("one passing error of NVML", "lab fault nvml-once; lab xid 31"),
    Harmless("a dead DCGM", "lab fault dcgm; systemctl stop nvidia-dcgm", "lab lift dcgm"),
    Harmless("a reload of systemd", "systemctl daemon-reload"),
    Warned(
        "a persistenced that cannot start",
        "lab fault persistenced; systemctl stop nvidia-persistenced",
        "lab lift persistenced; nodeagent start",
        code=4,
    ),
    Warned(
        "an nvidia.yaml that cannot be made",
        "lab fault cdi; rm /var/run/cdi/nvidia.yaml",
        "lab lift cdi; nodeagent start",
        code=88,
    ),
    Repaired("a stopped plugin", f"systemctl stop {PLUGIN_UNIT}", proof=f"test -S {SOCKET}"),
    Repaired("a frozen plugin", signal(PLUGIN_UNIT, "STOP"), proof=is_running(PLUGIN_UNIT)),
    Repaired("a deleted socket", f"rm {SOCKET}", proof=f"test -S {SOCKET}"),
    Repaired("a deleted drop-in", f"rm {DROP_IN}", proof=f"test -s {DROP_IN}"),
    Repaired("a deleted CDI specification", f"rm {PLUGIN_SPEC}", proof=f"test -s {PLUGIN_SPEC}"),
    Repaired("a deleted /dev/nvidia5", "umount /dev/nvidia5; rm /dev/nvidia5", proof="test -c /dev/nvidia5"),
    Repaired("a deleted hook", "rm /usr/bin/nvidia-ctk", proof="test -x /usr/bin/nvidia-ctk"),
    Repaired(
        "an optional library that was uninstalled",
        f"rm {LIBRARIES}/libnvidia-encode.so.*",
        proof=f"test -s {PLUGIN_SPEC} && ! grep libnvidia-encode {PLUGIN_SPEC}",
    ),
    Repaired(
        "a stopped persistenced",
        "systemctl stop nvidia-persistenced",
        proof="systemctl is-active nvidia-persistenced",
    ),
    Repaired("a restart of kubelet", "systemctl restart kubelet", proof=SAW_KUBELET),
]
BROKEN_SOFTWARE = [
    Reported(
        "a deleted libcuda",
        *moved(f"{LIBRARIES}/libcuda.so.*.*"),
        error="driver-files-missing",
        words="libcuda.so.580",
    ),
    Reported(
        "a deleted NVML",
        *moved(f"{LIBRARIES}/libnvidia-ml.so.*.*"),
        error="driver-files-missing",
        words="libnvidia-ml.so.580",
    ),
    Reported(
        "a hook that cannot run",
        "chmod -x /usr/bin/nvidia-ctk",
        "chmod +x /usr/bin/nvidia-ctk",
        error="canary-failed",
        words="/usr/bin/nvidia-ctk",
    ),
    Reported(
        "a deleted shim", *moved("/usr/bin/containerd-shim-runc-v2"), error="canary-failed", words="shim"
    ),
    Reported(
        "a plugin that cannot start",
        f"lab fault plugin; systemctl stop {PLUGIN_UNIT}",
        "lab lift plugin",
        error="device-plugin-failed",
    ),
    Reported("a frozen kubelet", signal("kubelet", "STOP"), signal("kubelet", "CONT"), error="kubelet-hung"),
    Reported(
        "a frozen containerd",
        signal("containerd", "STOP"),
        signal("containerd", "CONT"),
        error="runtime-hung",
    ),
]
BROKEN_GPUS = [
    BadGpu("an Xid that needs a reset", "lab xid 109 3", CLEAR, error="gpu-needs-reset", index=3),
    BadGpu(
        "an Xid that no table lists",
        "lab xid 190 6",
        f"systemctl restart {PLUGIN_UNIT}",
        error="gpu-suspect",
        index=6,
    ),
    BadGpu(
        "a pending row remap",
        "lab fault remap-pending",
        "lab lift remap-pending",
        error="gpu-needs-reset",
        index=0,
    ),
    BadGpu("a GPU that has left the bus", "lab gpus 7", "lab gpus 8", error="gpus-missing", index=7),
    Reported("a hung NVML", "lab fault nvml-hang", "lab lift nvml-hang", error="nvml-hung"),
    Reported("an NVML that fails", "lab fault nvml-error", "lab lift nvml-error", error="nvml-failed"),
    Reported(
        "a frozen fabric manager",
        signal(FABRIC, "STOP"),
        signal(FABRIC, "CONT"),
        error="fabric-manager-failed",
    ),
    Reported(
        "a dead fabric manager",
        f"lab fault fabricmanager; {signal(FABRIC, 'KILL')}",
        f"lab lift fabricmanager; systemctl start {FABRIC}; {CLEAR}",
        error="fabric-manager-failed",
    ),
]
BROKEN_AGENT = [
    Blinding(
        "no D-Bus",
        "systemctl stop dbus.socket dbus.service; lab xid 13",
        "systemctl start dbus.socket dbus.service",
        error="systemd-unreachable",
    ),
    Blinding(
        "a frozen agent",
        signal("nodeagent", "STOP"),
        signal("nodeagent", "CONT"),
        EXPIRY,
        error="status-expired",
    ),
    Blinding(
        "a status file that cannot be written",  # A guest may not shrink its /run, and so cannot fill it.
        "mount --bind /run/nodeagent /run/nodeagent && mount -o remount,bind,ro /run/nodeagent",
        "umount /run/nodeagent",
        EXPIRY,
        error="status-expired",
    ),
    Repaired("a deleted state.json", f"sleep 10; rm {STATE}", proof=f"""grep '"cudaPassed":"' {STATE}"""),
]


def ready_node(boot, sku, config):
    node = boot(sku, baked=True)
    node.run(f"cd {LIBRARIES}; f=$(echo libcuda.so.*.*); echo > libnvidia-encode${{f#libcuda}}")
    node.start(config)
    recovers(node, LIMIT)
    return node


def suffer(node, each):
    began, before = time.monotonic(), node.status()
    node.run(each.harm)
    try:
        each.judge(node, before)
    finally:
        print(f"{each.name}: judged after {time.monotonic() - began:.0f} s")
        node.run(each.undo)
    is_proved = isinstance(each, Harmless) and each.undo == Break.undo  # A pod has just worked.
    if not is_proved:
        recovers(node, each.limit)
    since_start = node.journal().rpartition("checking everything again")[2]
    if since_start.count("repairing: ") >= 3:
        node.start()  # It resets the count. Five repairs in ten minutes would be a fault of their own.


# Most breaks wait for one of the agent's timers, so four nodes share them.
@pytest.mark.long
@pytest.mark.parametrize(
    ("breaks", "sku", "config"),
    [(SURVIVED, H100, DCGM), (BROKEN_SOFTWARE, T4, {}), (BROKEN_GPUS, H100, DCGM), (BROKEN_AGENT, T4, {})],
    ids=["survived", "software", "gpus", "agent"],
)
def test_the_verdict_agrees_with_what_a_pod_gets_however_the_node_is_broken(boot, breaks, sku, config):
    node = ready_node(boot, sku, config)

    for each in breaks:
        suffer(node, each)
