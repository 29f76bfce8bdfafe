"""containerd's TOML: what its files add up to, and the smallest edits that the agent needs."""

import copy
import glob
import os
import re
import tomllib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, TypedDict

import msgspec

from nodeagent.model.errors import Cause, Failure

_RUNC = "io.containerd.runc.v2"
_RUNC_SHIMS = re.compile(r"io\.containerd\.(runc\.v[12]|runtime\.v1\.linux)|/.*/containerd-shim-runc-v[12]")
_SERVER = "io.containerd.server.v1.grpc"
# The name of the CRI plugin's table in each version of the file format.
_V1 = "cri"
_V2 = "io.containerd.grpc.v1.cri"
_V3 = "io.containerd.cri.v1.runtime"


class _Runtime(TypedDict, total=False):
    runtime_type: str
    options: dict[str, Any]


class _Section(TypedDict, total=False):
    default_runtime_name: str
    runtimes: dict[str, _Runtime]


class _Cri(TypedDict, total=False):
    enable_cdi: bool
    cdi_spec_dirs: list[str]
    containerd: _Section


class _Grpc(TypedDict, total=False):
    address: str


_Plugins = TypedDict(
    "_Plugins",
    {
        "cri": _Cri,
        "io.containerd.grpc.v1.cri": _Cri,
        "io.containerd.cri.v1.runtime": _Cri,
        "io.containerd.server.v1.grpc": _Grpc,
    },
    total=False,
)


class _Shape(TypedDict, total=False):
    """The keys that are read here."""

    version: int
    imports: list[Annotated[str, msgspec.Meta(pattern=r"^[^\x00]*$")]]
    disabled_plugins: list[str]
    grpc: _Grpc
    plugins: _Plugins


@dataclass(frozen=True)
class Runtimes:
    """What decides whether a container gets its GPU."""

    default: str
    binaries: dict[str, str]  # By runtime name. The program for runc's kind, otherwise the type.
    cdi: bool
    options: dict[str, dict[str, Any]] = field(default_factory=dict)  # Of each runtime of runc's kind.
    cdi_directories: tuple[str, ...] = ()  # Empty for containerd's defaults.

    @classmethod
    def of(
        cls,
        default: str,
        entries: Mapping[str, tuple[str | None, Any]],
        cdi: bool,
        cdi_directories: Sequence[str] = (),
    ) -> "Runtimes":
        """Build from `entries`, which has the type and the options of each runtime by its name."""
        binaries = {}
        options = {}
        for name, (kind, given) in entries.items():
            if kind and not _RUNC_SHIMS.fullmatch(str(kind)):
                binaries[name] = str(kind)
                continue
            settings = {key: value for key, value in (given or {}).items() if value}
            # The oldest shim calls the program Runtime.
            binaries[name] = str(settings.pop("BinaryName", None) or settings.pop("Runtime", "runc"))
            options[name] = settings
        return cls(default, binaries, cdi, options, tuple(map(str, cdi_directories)))

    def program(self, name: str) -> str:
        return self.binaries.get(name, "runc")

    def is_nvidia(self, name: str) -> bool:
        return os.path.basename(self.program(name)).startswith("nvidia-container-runtime")

    def shares_the_kernel(self, name: str) -> bool:
        """Whether the runtime starts ordinary containers, unlike Kata or gVisor."""
        return name in self.options or name not in self.binaries

    @property
    def nvidia(self) -> str | None:
        """The name of NVIDIA's runtime, if there is one."""
        return next((name for name in (self.default, "nvidia", *self.binaries) if self.is_nvidia(name)), None)

    @property
    def default_is_nvidia(self) -> bool:
        return self.is_nvidia(self.default)

    @property
    def default_is_runc(self) -> bool:
        return os.path.basename(self.program(self.default)) == "runc"


@dataclass(frozen=True)
class File:
    path: Path
    text: str
    data: dict[str, Any]


def _merged(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    merged = below | above
    for key, value in above.items():
        if isinstance(value, dict) and isinstance(below.get(key), dict):
            merged[key] = _merged(below[key], value)
    return merged


def _parse(path: Path, fallback: str | None = None) -> File:
    try:
        text = fallback if fallback and not path.exists() else path.read_bytes().decode()
        data = tomllib.loads(text)
        msgspec.convert(data, _Shape)
        # A key of a thousand dotted parts is to overflow the stack here, and not in the middle of an edit.
        return File(path, text, copy.deepcopy(data))
    except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
        raise Failure(
            Cause.CONTAINERD_FAILED, f"{path}: {getattr(error, 'strerror', None) or error}"
        ) from None


class Configuration:
    """The main file and its imports, in the order in which containerd of that release loads them."""

    def __init__(self, main: Path, release: tuple[int, ...]) -> None:
        self._modern = release >= (2,)
        self._loses_version_1 = (2,) <= release < (2, 3)  # Its migration drops their CRI table.
        self.files = [_parse(main, "version = 2\n")]
        self._version = self.files[0].data.get("version", 1)
        # `containerd config default` prints an import of conf.d, but only one that is written is followed.
        for file in self.files:  # The list grows, so that imports of imports are followed too.
            for pattern in file.data.get("imports", []):
                pattern = os.path.normpath(file.path.parent / pattern)
                names = sorted(glob.glob(pattern)) if "*" in pattern else [pattern]
                for path in map(Path, names):
                    if all(path != seen.path for seen in self.files):
                        self.files.append(_parse(path))

    @property
    def socket(self) -> str:
        for file in reversed(self.files):
            for table in (file.data.get("plugins", {}).get(_SERVER, {}), file.data.get("grpc", {})):
                if address := table.get("address"):
                    return str(address)
        return "/run/containerd/containerd.sock"

    @property
    def serves_cri(self) -> bool:
        return not any({_V1, _V2, _V3} & set(file.data.get("disabled_plugins", [])) for file in self.files)

    def _tables(self, file: File) -> list[str]:
        """The CRI tables that the file has, weakest first. AKS puts version 3's table in a version 2 file."""
        version = file.data.get("version", self._version)
        if version >= 3:
            names = [_V3]
        elif version < 2 and self._loses_version_1:
            names = []
        else:
            names = [_V1 if version < 2 else _V2]
            if self._modern:
                names.append(_V3)
        return [name for name in names if name in file.data.get("plugins", {})]

    def _cri(self) -> dict[str, Any]:
        """The CRI settings that all the files add up to."""
        cri: dict[str, Any] = {}
        for file in self.files:
            own: dict[str, Any] = {}
            for table in (file.data["plugins"][name] for name in self._tables(file)):
                # containerd 2 moves the old table into the new one without looking inside `runtimes`.
                section = own.get("containerd", {}) | table.get("containerd", {})
                own = own | table | {"containerd": section}
            if self._modern:
                cri = _merged(cri, own)
            elif own:
                # The imports trap: before 2.0 a later file's table replaces the whole of an earlier one.
                cri = own
        return cri

    def runtimes(self) -> Runtimes:
        cri = self._cri()
        section = cri.get("containerd", {})
        entries = {
            name: (runtime.get("runtime_type"), runtime.get("options"))
            for name, runtime in section.get("runtimes", {}).items()
        }
        return Runtimes.of(
            section.get("default_runtime_name", "runc"),
            entries,
            cri.get("enable_cdi", self._modern),
            cri.get("cdi_spec_dirs", ()),
        )

    def why_cri_would_not_load(self) -> str | None:
        """Settings that `containerd config dump` accepts, and on which the CRI plugin then gives up."""
        cri = self._cri()
        runtimes = self.runtimes()
        section = cri.get("containerd", {})
        registry = cri.get("registry")
        if runtimes.default != "runc" and runtimes.default not in runtimes.binaries:
            return f"default_runtime_name is {runtimes.default}, and there is no such runtime"
        if self._modern:
            return None
        kind = section.get("runtimes", {}).get(runtimes.default, {}).get("runtime_type")
        for key, table in (("systemd_cgroup", cri), ("no_pivot", section)):
            if table.get(key) and kind != "io.containerd.runtime.v1.linux":
                return (
                    f"{key} = true works only with the runtime type io.containerd.runtime.v1.linux; remove it"
                )
        if isinstance(registry, dict) and registry.get("config_path") and registry.get("mirrors"):
            return "registry.mirrors and registry.config_path are both set; remove one"
        return None

    def _target(self) -> tuple[File, str]:
        """The file to edit, and its CRI table.

        The edit goes into the file whose table wins. A drop-in would have to repeat the whole table on
        containerd 1, and would then hide every later edit of the original.
        """
        target = next((file for file in reversed(self.files) if self._tables(file)), self.files[0])
        version = target.data.get("version", self._version)
        if version < 2 and self._loses_version_1:
            return _as_version_2(target), _V2
        if tables := self._tables(target):
            return target, tables[-1]
        if version >= 3:
            return target, _V3
        if version == 2:
            return target, _V2
        return target, _V1

    def _table_with_runtimes(self, file: File) -> str | None:
        """The strongest of the file's CRI tables that defines runtimes."""
        for table in reversed(self._tables(file)):
            if "runtimes" in file.data["plugins"][table].get("containerd", {}):
                return table
        return None

    def with_default(self, name: str) -> tuple[File, str]:
        """The file to change and its new text, with `name` as the default runtime."""
        target, table = self._target()
        return target, _edited(target, {"plugins": {table: {"containerd": {"default_runtime_name": name}}}})

    def with_nvidia(self, binary: str, as_default: bool) -> tuple[File, str]:
        """The file to change and its new text, with NVIDIA's runtime in it and CDI on."""
        target, table = self._target()
        now = self.runtimes()
        defined = self._cri().get("containerd", {}).get("runtimes", {})

        runtimes: dict[str, Any] = {}
        if now.default not in defined:
            runtimes[now.default] = {"runtime_type": _RUNC}  # Naming any runtime drops the built-in one.
        name = now.nvidia or "nvidia"
        if not now.nvidia:
            model = defined.get(now.default if now.default_is_runc else "runc", {})
            runtimes[name] = _merged(
                copy.deepcopy(model), {"runtime_type": _RUNC, "options": {"BinaryName": binary}}
            )
        changes: dict[str, Any] = {} if now.cdi else {table: {"enable_cdi": True}}
        if as_default and now.default_is_runc:
            changes = _merged(changes, {table: {"containerd": {"default_runtime_name": name}}})
        if runtimes:
            home = self._table_with_runtimes(target) or table
            changes = _merged(changes, {home: {"containerd": {"runtimes": runtimes}}})
        return target, _edited(target, {"plugins": changes})


def _as_version_2(file: File) -> File:
    """A file of version 1 means the same as version 2, as long as it names no plugin."""
    if any(file.data.get(key) for key in ("plugins", "disabled_plugins", "required_plugins", "imports")):
        why = f"{file.path} is of version 1, whose CRI settings this containerd ignores"
        raise Failure(Cause.CONTAINERD_FAILED, f"{why}; convert it with `containerd config migrate`")
    return File(file.path, _edited(file, {"version": 2}), file.data | {"version": 2})


def _edited(file: File, changes: dict[str, Any]) -> str:
    """The file's text with `changes`. Keeps comments and layout, and proves that nothing else changed."""
    import tomlkit

    def inline(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        table = tomlkit.inline_table()
        table.update({key: inline(item) for key, item in value.items()})
        return table

    def update(table: Any, changes: dict[str, Any], style: Callable[[Any], Any]) -> None:
        for key, value in changes.items():
            if isinstance(value, dict) and key in table:
                update(table[key], value, style)
            else:
                table[key] = style(value)

    # Below a dotted key, tomlkit puts a new [table] in the wrong place.
    for style in (copy.copy, inline):
        with suppress(ValueError, RecursionError, tomlkit.exceptions.TOMLKitError):
            document = tomlkit.parse(file.text)
            update(document, changes, style)
            text = tomlkit.dumps(document)
            if tomllib.loads(text) == _merged(file.data, changes):
                return text
    raise Failure(
        Cause.CONTAINERD_FAILED, f"{file.path} cannot be edited safely; add NVIDIA's runtime by hand"
    )
