"""What the agent costs while nothing happens, and how its work grows."""

import time

from tests.bench.measuring import PYTHON, Figure, guest, override, program, seconds, typical

IDLE_SECONDS = 900  # The longest interval of a step.
POLLS = 10_000
GROUP = "/sys/fs/cgroup/system.slice/nodeagent.service"
TAGGED = "azurelinux/3.0/azure-container-linux/nvidia-driver-cuda-open"


def _megabytes(node, kind="Pss"):
    """Other guests share the agent's files, and so lower its PSS: run this with none up."""
    rollups = f"for pid in $(cat {GROUP}/cgroup.procs); do cat /proc/$pid/smaps_rollup; done"
    total = f"{rollups} | awk '/^{kind}:/ {{n += $2}} END {{print n}}'"
    return typical(lambda: int(node.out(total)) * 1024 / 1e6, 3)


def _cpu_seconds(node):
    return int(node.out(f"awk '/^usage_usec/ {{print $2}}' {GROUP}/cpu.stat")) / 1e6


def idle():
    with guest() as node:
        node.start()
        time.sleep(5)
        before = _cpu_seconds(node)
        time.sleep(IDLE_SECONDS)
        yield Figure(
            "Idle CPU", "% of a core", 100 * (_cpu_seconds(node) - before) / IDLE_SECONDS, limit=0.25
        )


def memory():
    with guest() as node:
        node.start()
        time.sleep(20)
        yield Figure("Idle memory", "MB PSS", _megabytes(node), limit=60)


def growth():
    with guest() as node:
        node.start()
        override(node, f"ExecStart=\nExecStart={program(node)} hurried")
        node.run("echo 0 > /root/polls; systemctl restart nodeagent")

        def after_polls(count):
            node.run(f'until [ "0$(cat /root/polls)" -ge {count} ]; do sleep 1; done', timeout=3600)
            assert node.status()["state"] == "ready"
            # The least, because a survey's child comes and goes.
            return min(_megabytes(node, "Anonymous") for _ in range(5))

        warmed = after_polls(1000)
        halfway = after_polls(1000 + POLLS // 2)
        ended = after_polls(1000 + POLLS)
        yield Figure(f"Memory's growth over {POLLS} polls", "MB", ended - warmed, limit=0)
        yield Figure("  in their second half", "MB", ended - halfway)
        for rounds in (2, 3, 4):
            before, ended = ended, after_polls(1000 + rounds * POLLS)
            yield Figure(f"  in the next {POLLS}", "MB", ended - before)


def status():
    with guest(kubernetes=False) as node:
        node.start()
        took = typical(lambda: seconds(node, "nodeagent status"), 15)
        baseline = typical(lambda: seconds(node, f"{PYTHON} -c pass"), 15)
        yield Figure("nodeagent status, against python -c pass", "s", took, baseline, 3 * baseline)


def _cost(node, command):
    peak = float(node.out(f"{program(node)} peak {command}"))
    return typical(lambda: seconds(node, command), 3), peak


def _tenfold(name, usual, large):
    for unit, small, big in zip(("s", "MB"), usual, large, strict=True):
        yield Figure(name, unit, big, small, 10 * small)


def _with_gpus(count):
    with guest(gpus=count) as node:
        assert node.start()["gpus"]["advertised"] == count
        return typical(lambda: seconds(node, "nodeagent start"), 3), _megabytes(node)


def scale():
    yield from _tenfold("Checking 80 GPUs, against 8", _with_gpus(8), _with_gpus(80))
    with guest(kubernetes=False) as node:

        def reading(lines):
            node.run(f"seq {lines} | sed 's/.*/NVRM: Xid (PCI:0001:00:00): 13, pid=&/' > /root/log")
            return _cost(node, "nodeagent doctor --kernel-log /root/log")

        yield from _tenfold("A log of 1,000,000 Xids, against 100,000", reading(100_000), reading(1_000_000))

        def listing(count):
            node.run(
                f"cd /srv/registry/docker/registry/v2/repositories/{TAGGED}/_manifests/tags;"
                f" seq -f v3.0.20260809-%g-azlinux3-x86-64 {count} | xargs mkdir -p"
            )
            command = f"{program(node)} tags 127.0.0.1:5000/{TAGGED}"
            assert f"-{count}-azlinux3" in node.run(command).stdout
            return _cost(node, command)

        yield from _tenfold("10,000 registry tags, against 1,000", listing(1000), listing(10_000))
