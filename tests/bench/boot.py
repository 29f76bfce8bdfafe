"""From a bare host to `ready`, and from a warm boot to `driver`."""

from statistics import median

from tests.bench.measuring import PYTHON, Figure, guest, moments, program, seconds, typical
from tests.scenarios.operator import H100

# Each of these is waited for once, and none can begin before the one before it has ended.
DELAYS = {"imds": 1, "dkms": 20, "modprobe": 2, "fabric": 8, "plugin": 1}
DOWNLOAD = 1
LIBRARIES = "import pystemd, pyroute2, pynvml, requests, structlog, tenacity"


def _bring_up(serial=False):
    with guest() as node:
        for name, delay in (DELAYS | {"download": DOWNLOAD}).items():
            node.delay(name, delay)
        if serial:
            _override(node, f"ExecStart=\nExecStart={program(node)} daemon")
        took = seconds(node, "nodeagent start --wait ready")
        # The plugin's package can come while the driver loads.
        debs = [call for call in node.calls("archive GET") if ".deb" in call and "plugin" not in call]
        return took, sum(DELAYS.values()) + DOWNLOAD * len(debs)


def _override(node, settings):
    node.write("/etc/systemd/system/nodeagent.service.d/bench.conf", f"[Service]\n{settings}\n")
    node.run("systemctl daemon-reload")


def bring_up():
    took, path = map(median, zip(*(_bring_up() for _ in range(3)), strict=True))
    yield Figure("First bring-up, against its delays' critical path", "s", took, path, 1.1 * path)
    yield Figure("  one step at a time", "s", typical(lambda: _bring_up(serial=True)[0], 3))


def work():
    for system, job in (("ubuntu-24.04", "apt"), ("azurelinux-3", "dnf"), ("acl", "sysext")):
        with guest(H100, os=system) as node:
            node.start()
            own = r"Reload(ing)? requested from client .*unit nodeagent\.service"
            yield Figure(f"The daemon's reloads on {system}", "", len(moments(node, own, "")), limit=2)
            if job == "sysext":
                runs = moments(node, "^Starting ", "-u nodeagent-sysext")
                yield Figure("  sysext refreshes", "", len(runs), limit=1)
            else:
                done = {"apt": r"^\(Reading database .*installed", "dnf": "^Running transaction$"}[job]
                yield Figure(
                    "  package transactions", "", len(moments(node, done, f"-u nodeagent-{job}")), limit=2
                )


def warm():
    with guest(kubernetes=False) as node:
        node.start()
        node.run("systemctl add-wants multi-user.target lab-imds.service")  # So that it answers at once.

        def reboot():
            node.reboot()
            node.run("sleep 6; nodeagent wait --for driver")  # Watching sooner would take a core from it.
            began = int(node.show("nodeagent", "ExecMainStartTimestampMonotonic")) / 1e6
            took = moments(node, "^the driver is ready", clock="MONOTONIC")[-1] - began
            # After each boot, because the machine's speed drifts.
            return took, typical(lambda: seconds(node, f"{PYTHON} -c '{LIBRARIES}'"), 3)

        def figure(name):
            took, baseline = map(median, zip(*(reboot() for _ in range(5)), strict=True))
            return Figure(name, "s", took, baseline, 2 * baseline)

        yield figure("Warm boot to driver, against importing six libraries")
        # As the baseline does, it then has the cores to itself.
        _override(node, "ExecStartPre=sleep 3")
        yield figure("  once the rest of the boot has finished")
