"""A short-lived container, started through CRI as kubelet would start it, that reports what it sees.

No image is pulled. The container has the runtime's sandbox image, and the host's shell is mounted into it.

The numbers given to `field` and `grpc` are field numbers in CRI's api.proto.
"""

import re
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from nodeagent.kube import grpc
from nodeagent.kube.cri import Runtime
from nodeagent.kube.grants import Grant
from nodeagent.kube.grpc import CallFailed, field
from nodeagent.system import files, programs
from nodeagent.system.units.machines import Machine

_NAME = "nodeagent-canary"
_LOGS = Path("/run/nodeagent/canary")
_SECONDS = 60
_TRIES = 8
# Values of CRI's enums NamespaceMode, ContainerState and PodSandboxState.
_OWN_NAMESPACE = 1
_NODES_NAMESPACE = 2
_CONTAINER_EXITED = 2
_SANDBOX_READY = 0
# The node's network needs no CNI plugin, which a new node may not have yet.
_NAMESPACES = field(1, _NODES_NAMESPACE) + field(2, _OWN_NAMESPACE)  # network, pid
# The script may use only the shell's built-in commands. Its arguments are the device nodes to open.
_SCRIPT = """\
for node in /dev/* /dev/nvidia*/*; do [ -c "$node" ] && echo "canary device $node"; done
for node; do [ -c "$node" ] && (: <> "$node") && echo "canary opened $node"; done
while read -r _ _ _ _ place _; do
    case $place in
    */libcuda.so.* | */libnvidia-ml.so.*) [ -s "$place" ] && echo "canary library $place" ;;
    esac
done < /proc/self/mountinfo
echo "canary end ."
"""


class CannotRun(Exception):
    """The canary has a problem of its own, which says nothing about pods."""


class NoContainer(Exception):
    """The runtime starts no container at all, with or without a GPU."""


class NotStarted(Exception):
    """The sandbox runs, and the container in it does not."""


class _Interrupted(Exception):
    """Every two seconds, kubelet stops the sandboxes that are not of its pods."""


@dataclass(frozen=True)
class Sight:
    """The device nodes and driver libraries that the canary's container found."""

    devices: frozenset[str]
    opened: frozenset[str]
    libraries: frozenset[str]  # File names.

    @property
    def gpus(self) -> list[str]:
        return sorted(path for path in self.devices if re.fullmatch(r"/dev/nvidia[0-9]+", path))


def parse(log: str) -> Sight | None:
    """What the container's log reports. None if the container did not reach the end of its script."""
    said = re.findall(r"\bcanary (\w+) ([\w./+-]+)", log)
    if ("end", ".") not in said:
        return None
    return Sight(
        devices=frozenset(path for kind, path in said if kind == "device"),
        opened=frozenset(path for kind, path in said if kind == "opened"),
        libraries=frozenset(Path(path).name for kind, path in said if kind == "library"),
    )


def _entries(number: int, mapping: dict[str, str]) -> bytes:
    """Encode a map field, or a repeated KeyValue."""
    return b"".join(field(number, field(1, key) + field(2, value)) for key, value in mapping.items())


def _image(runtime: Runtime) -> str:
    """The id of the sandbox image. Starting a sandbox without that image would pull it."""
    if runtime.sandbox_image:
        status = runtime.call("ImageService/ImageStatus", field(1, field(1, runtime.sandbox_image)))
        images = list(grpc.fields(status, 1))
    else:
        listed = grpc.fields(runtime.call("ImageService/ListImages", seconds=30), 1)
        pinned = [image for image in listed if grpc.number(image, 8)]  # pinned
        images = sorted(pinned, key=lambda image: grpc.number(image, 4))  # size, the smallest first
    if not images:
        raise CannotRun(f"{runtime.name} has no sandbox image until the first pod pulls it")
    return grpc.text(images[0], 1)


def _handler(runtime: Runtime) -> str:
    """The runtime handler for the canary. Empty means the default.

    The default will not do if it starts a VM or a kernel of its own, as Kata and gVisor do.
    """
    handlers = runtime.handlers
    if not handlers or handlers.shares_the_kernel(handlers.default):
        return ""
    if handlers.shares_the_kernel("runc") and "runc" in handlers.binaries:
        return "runc"
    raise CannotRun(f"the default runtime, {handlers.default}, does not run containers on the node's kernel")


def _shell(machine: Machine) -> tuple[list[str], dict[str, str]]:
    """The command that starts the machine's shell in any image, and the files to mount for it."""
    inside = ["chroot", str(machine.view)] if machine.name else []
    listing = programs.run(*inside, "env", "LD_TRACE_LOADED_OBJECTS=1", "/bin/sh").output
    mounts = {"/canary/sh": "/bin/sh"}
    for name, path in re.findall(r"^\s*(lib\S+) => (/\S+)", listing, re.M):
        mounts[f"/canary/{name}"] = path
    if not (loader := re.search(r"^\s*(/\S+)", listing, re.M)):
        return ["/canary/sh"], mounts  # It is linked statically.
    mounts["/canary/loader"] = loader[1]
    return ["/canary/loader", "--library-path", "/canary", "/canary/sh"], mounts


class _Pod:
    def __init__(self, runtime: Runtime, handler: str = "") -> None:
        self._runtime = runtime
        self._image = _image(runtime)
        self._handler = handler or _handler(runtime)
        self._uid = str(uuid.uuid4())
        self._id = ""
        self._labels = {
            "io.kubernetes.pod.name": _NAME,
            "io.kubernetes.pod.namespace": "nodeagent",
            "io.kubernetes.pod.uid": self._uid,
        }

    def _call(self, method: str, request: bytes) -> bytes:
        try:
            return self._runtime.call(f"RuntimeService/{method}", request, _SECONDS)
        except grpc.Refused as refusal:
            # Without the ids, which differ at each try, one fault keeps one message.
            raise CallFailed(re.sub(r'[0-9a-f]{64}|time="[^"]*" ?', "", refusal.answer)[-600:]) from None

    def _configuration(self) -> bytes:
        """A PodSandboxConfig."""
        handlers = self._runtime.handlers
        options = handlers.options.get(self._handler or handlers.default, {}) if handlers else {}
        cgroup_parent = "system.slice" if options.get("SystemdCgroup") else ""
        metadata = field(1, _NAME) + field(2, self._uid) + field(3, "nodeagent")  # name, uid, namespace
        security = field(1, _NAMESPACES)  # namespace_options
        parts = [
            field(1, metadata),
            field(3, str(_LOGS)),  # log_directory
            _entries(6, self._labels),
            field(8, field(1, cgroup_parent) + field(2, security)),  # linux
        ]
        return b"".join(parts)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Run the sandbox for the length of the block. kubelet removes one that a killed agent leaves."""
        try:
            answer = self._call("RunPodSandbox", field(1, self._configuration()) + field(2, self._handler))
        except CallFailed as error:
            raise NoContainer(error) from None
        self._id = grpc.text(answer, 1)
        try:
            yield
        finally:
            for method in ("StopPodSandbox", "RemovePodSandbox"):
                with suppress(CallFailed):
                    self._call(method, field(1, self._id))

    def _container(self, grant: Grant, nodes: Sequence[str], log: str) -> bytes:
        """A ContainerConfig, for root with no capabilities."""
        command, shell_files = _shell(self._runtime.machine)
        # container_path, host_path, readonly
        mounts = [field(1, inside) + field(2, path) + field(3, True) for inside, path in shell_files.items()]
        variables = {"NVIDIA_DRIVER_CAPABILITIES": "compute,utility"} | grant.variables
        security = (
            field(1, field(2, "ALL"))  # capabilities.drop_capabilities
            + field(3, _NAMESPACES)  # namespace_options
            + field(5, b"")  # run_as_user, where an empty message means 0
            + field(11, True)  # no_new_privs
        )
        parts = [
            field(1, field(1, "canary")),  # metadata.name
            field(2, field(1, self._image)),  # image.image
            field(3, *command, "-c", _SCRIPT, "canary", *nodes),  # command
            _entries(6, variables),  # envs
            field(7, *mounts, *grant.mounts),
            field(8, *grant.devices),
            _entries(9, self._labels | {"io.kubernetes.container.name": "canary"}),
            _entries(10, grant.annotations),
            field(11, log),  # log_path
            field(15, field(2, security)),  # linux.security_context
            field(17, *(field(1, name) for name in grant.cdi_devices)),
        ]
        return b"".join(parts)

    def _was_stopped(self) -> bool:
        try:
            status = next(grpc.fields(self._call("PodSandboxStatus", field(1, self._id)), 1), b"")
            return grpc.number(status, 3) != _SANDBOX_READY  # state
        except CallFailed:
            return True

    def _has_exited(self, container: str) -> bool:
        status = next(grpc.fields(self._call("ContainerStatus", field(1, container)), 1), b"")
        return grpc.number(status, 3) == _CONTAINER_EXITED  # state

    def look(self, grant: Grant, nodes: Sequence[str]) -> Sight:
        """Run the script in a new sandbox, once, and return what it reports."""
        log = self._runtime.machine.seen(_LOGS) / f"{self._uid}.log"
        configuration = self._container(grant, nodes, log.name)
        log.parent.mkdir(parents=True, exist_ok=True)
        try:
            # Held open, because kubelet deletes the log of a stranger's container that has ended.
            with open(log, "w+", errors="replace") as output, self.running():
                problem = self._run(configuration)
                # The runtime may still be copying the last lines.
                deadline = time.monotonic() + (0 if problem else 2)
                said = output.read()
                while not parse(said) and time.monotonic() < deadline:
                    time.sleep(0.02)
                    said += output.read()
                if sight := parse(said):
                    return sight
                problem = problem or f"its script did not end: {programs.last_lines(said, 2)}"
                if self._was_stopped():
                    raise _Interrupted(problem)
                raise NotStarted(problem)
        finally:
            files.remove(log)

    def start_bare(self) -> None:
        """Starts the sandbox image's own program, with nothing of the canary's in the container."""
        linux = field(2, field(3, _NAMESPACES))  # security_context.namespace_options
        # metadata.name, image.image, linux
        bare = field(1, field(1, "bare")) + field(2, field(1, self._image)) + field(15, linux)
        with self.running():
            try:
                self._start(bare + _entries(9, self._labels))
            except CallFailed as error:
                if not self._was_stopped():
                    raise NoContainer(error) from None

    def _start(self, configuration: bytes) -> str:
        """Create and start a container in the sandbox, and return its id."""
        request = field(1, self._id) + field(2, configuration) + field(3, self._configuration())
        container = grpc.text(self._call("CreateContainer", request), 1)
        self._call("StartContainer", field(1, container))
        return container

    def _run(self, configuration: bytes) -> str | None:
        """Runs the container to its end. Returns what went wrong."""
        deadline = time.monotonic() + _SECONDS
        try:
            container = self._start(configuration)
            while not self._has_exited(container):
                if time.monotonic() > deadline:
                    return f"it did not end in {_SECONDS} s"
                time.sleep(0.02)
        except CallFailed as error:
            return str(error)
        return None


def _look(runtime: Runtime, grant: Grant, nodes: Sequence[str]) -> Sight:
    """Run the canary, again if kubelet stops its sandbox.

    The runtime is slow to notice a stopped sandbox, and may report a failed container instead. So a failure
    is raised when the same message comes twice. If the messages differ, the last is raised after all tries.
    """
    failures: list[NoContainer | NotStarted] = []
    for _ in range(_TRIES):
        try:
            return _Pod(runtime, grant.handler).look(grant, nodes)
        except _Interrupted as error:
            last = str(error)
        except (NoContainer, NotStarted) as error:
            last = str(error)
            if last in map(str, failures):
                raise
            failures.append(error)
        except (CallFailed, OSError) as error:
            raise CannotRun(error) from None
    if len(failures) > 1:
        raise failures[-1]
    raise CannotRun(f"its sandbox was stopped in each of {_TRIES} tries: {last}")


def look(runtime: Runtime, grant: Grant, nodes: Sequence[str] = ()) -> Sight:
    """What a container with that grant sees. It also tries to open `nodes`.

    Raises `NoContainer`, `NotStarted` where the grant is to blame, or `CannotRun`.
    """
    try:
        return _look(runtime, grant, nodes)
    except NotStarted as failure:
        try:
            _look(runtime, Grant(handler=grant.handler), ())
        except NotStarted as error:
            with suppress(CallFailed):
                _Pod(runtime, grant.handler).start_bare()
            raise CannotRun(f"its shell does not run even with no GPU: {error}") from None
        raise failure from None


def why_no_plain_container(runtime: Runtime) -> str | None:
    """Why a container with no GPU does not start. None if it does. Raises `CannotRun`."""
    try:
        look(runtime, Grant())
    except NoContainer as error:
        return str(error)
    except NotStarted:
        pass  # Its second try has worked.
    return None


def obstacle(runtime: Runtime) -> str | None:
    """Why no canary can be started now."""
    try:
        _Pod(runtime)
    except (CannotRun, CallFailed) as error:
        return str(error)
    return None
