"""How soon the agent acts on kubelet, and on a failure."""

from tests.bench.measuring import Figure, guest, moments, seconds, typical
from tests.scenarios.operator import DRA, NC_H100, PLUGIN_UNIT
from tests.scenarios.test_repair import HARMS

SOCKET = "/var/lib/kubelet/device-plugins/kubelet.sock"


def registration():
    with guest() as node:
        node.start()

        def after_socket(then):
            node.run(
                f"systemctl stop kubelet; sleep 1; systemctl stop {PLUGIN_UNIT}; rm -f {SOCKET}; sleep 1"
            )
            node.run(f"systemctl start --no-block kubelet; {then}; sleep 4")
            registered = moments(node, "^Registered device plugin", f"-u {PLUGIN_UNIT}")[-1]
            return registered - float(node.out(f"stat -c %.6Y {SOCKET}"))

        took = typical(lambda: after_socket(":"), 3)
        node.run("systemctl stop nodeagent")
        by_hand = f"until [ -S {SOCKET} ]; do sleep 0.01; done; systemctl start {PLUGIN_UNIT}"
        baseline = typical(lambda: after_socket(by_hand), 3)
        yield Figure("kubelet's socket to registration, against by hand", "s", took, baseline, baseline + 0.3)


def resource_slice():
    slices = "kubectl get resourceslices -o jsonpath={.items[*].metadata.uid}"
    renewed = f'until new=$({slices}); [ "${{new:-$old}}" != "$old" ]; do sleep 0.1; done'
    with guest() as node:
        node.start(DRA)
        before = f"nodeagent start >/dev/null 2>&1; old=$({slices})"
        took = typical(lambda: seconds(node, f"systemctl restart kubelet; {renewed}", before), 3)
        yield Figure("ResourceSlice back after a kubelet restart", "s", took, limit=5)


def repairs():
    with guest(NC_H100, control_plane=False) as node:
        node.start({"driver": {"rdma": {"enabled": True}}})

        def mending(harm, proof):
            # `start` resets the count of repairs, which would otherwise slow them down.
            before = f"nodeagent start >/dev/null 2>&1; sleep 1; {harm}"
            return typical(lambda: seconds(node, f"until {proof}; do sleep 0.02; done", before), 3)

        for harm, _, proof in HARMS:
            yield Figure(f"Repair after {harm[:40]}", "s", mending(harm, proof))


def _verdict(fault, code):
    with guest() as node:
        node.fault(fault)
        node.refused(code=code)
        return typical(lambda: seconds(node, f"nodeagent start || [ $? = {code} ]"), 3)


def verdict():
    for fault, code in {"modprobe": 84, "fabricmanager": 79, "cuinit": 82, "plugin": 86}.items():
        yield Figure(f"start to the verdict on a failing {fault}", "s", _verdict(fault, code), limit=5)
