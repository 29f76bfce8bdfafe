"""The driver and its companions, as system extensions: one set, merged in one refresh."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from nodeagent.engine.memory import Memory
from nodeagent.engine.step import Drifted, Fine, Verdict
from nodeagent.model.errors import Cause, Failure
from nodeagent.model.facts import Release
from nodeagent.model.log import note
from nodeagent.nvidia.driver import driverfiles, replacement
from nodeagent.nvidia.driver.contract import DriverSource, Staging
from nodeagent.nvidia.driver.packages.recipes import Versions
from nodeagent.nvidia.driver.sysexts.sysext_images import Source
from nodeagent.nvidia.driver.users import DriverUsers
from nodeagent.nvidia.host import Host, HostStep
from nodeagent.system import device_nodes, disk, kernel, programs, sysext
from nodeagent.system.stored import state
from nodeagent.system.units import jobs, systemd


class _Rejected(Memory):
    """The sets of images that were merged under a loaded driver, and had to be taken back."""

    def __init__(self) -> None:
        self.reasons: dict[object, str] = {}


@dataclass(frozen=True, kw_only=True)
class SysextsMerged(DriverSource):
    id: str = "driver-sysexts"
    summary: str = "driver sysexts"
    users: DriverUsers
    source: Source
    driver: str | None  # None where the driver is adopted.
    other_drivers: tuple[str, ...]
    companions: tuple[tuple[str, str], ...]  # Each with a program that it must bring.
    versions: Versions
    patience: float
    tagged: tuple[str, ...] = ()  # Those that go with the driver's version, and so follow an upgrade's tag.
    stopgap: bool = field(compare=False)
    cache_only: bool = False
    cause = Cause.SYSEXT_MERGE_FAILED

    def _source(self, name: str) -> Source:
        return self.source if name in self.tagged else replace(self.source, tag=None)

    def _names(self) -> list[str]:
        """A companion that somebody else merged is theirs."""
        ours = state.load().sysexts
        companions = [name for name, program in self.companions if name in ours or not programs.find(program)]
        return [self.driver, *companions] if self.driver else companions

    def _defect(self, names: list[str]) -> str | None:
        merged, found = sysext.merged(), driverfiles.find_driver()
        if absent := [name for name in names if name not in merged]:
            return f"not merged: {', '.join(absent)}"
        if surplus := [name for name in self.other_drivers if self.driver and name in merged]:
            return f"{surplus[0]} is merged too"
        if not (found.on_disk or not self.driver) or not found.library:
            return f"{self.driver} has no driver for this kernel: {found}"
        if not self.versions.accept(found.library):
            return f"this release of the OS has driver {found.library}, which is ruled out here"
        return next(
            (f"{name} has no {program}" for name, program in self.companions if not programs.find(program)),
            None,
        )

    def check(self, host: Host) -> Verdict:
        names = self._names()
        if self.cache_only:
            absent = [name for name in names if not self._source(name).local(name)]
            return (
                Drifted(f"not cached: {', '.join(absent)}")
                if absent
                else Fine(f"{', '.join(names)} are cached")
            )
        if defect := self._defect(names):
            return Drifted(defect)
        if state.load().sysexts_before:
            return Drifted("the last merge was interrupted")
        if any(state.load().sysexts.get(name) != self._source(name).edition for name in names):
            return Drifted(f"the extensions are not those of {self.source.version}")
        return Fine(
            f"{', '.join(names) or 'nothing more'} merged, with driver {driverfiles.find_driver().library}"
        )

    def _serving(self) -> dict[str, Path]:
        """A driver that is right stays as it is, so that a companion that fails cannot cost the node it."""
        name, found = self.driver, driverfiles.find_driver()
        if not name or self.cache_only or state.load().sysexts.get(name) != self._source(name).edition:
            return {}
        works = name in sysext.merged() and found.usable and self.versions.accept(found.usable.version)
        return {name: image} if works and (image := sysext.linked(name)) and image.exists() else {}

    def _images(self, names: list[str]) -> dict[str, Path]:
        local = {name: image for name in names if (image := self._source(name).local(name))} | self._serving()
        if not (absent := [name for name in names if name not in local]):
            return local
        if not self.source.repository:
            why = f"the cache has no {', '.join(absent)} for {self.source.version} on {self.source.arch}"
            raise Failure(Cause.CACHED_PACKAGE_MISSING, why)
        disk.require(disk.SYSEXTS)
        note(f"pulling {', '.join(absent)} from {self.source.repository}")
        with ThreadPoolExecutor() as pool:
            return local | dict(
                zip(absent, pool.map(lambda name: self._source(name).fetch(name), absent), strict=True)
            )

    def apply(self, host: Host) -> None:
        with replacement.reporting(self.stopgap, sysext.JOB):
            jobs.adopt(sysext.JOB, self.patience)
            names = self._names()
            images = self._images(names)
            if self.cache_only:
                return
            # Trying a set costs the node its driver for a moment, so one that was no good is not tried again.
            trial = self, frozenset((path, path.stat().st_ctime_ns) for path in images.values())
            if why := host.memory(_Rejected).reasons.get(trial):
                raise Failure(self.cause, why)
            serving = kernel.has_loaded("nvidia")
            if why := self._swap(names, dict.fromkeys(self.other_drivers if self.driver else ()) | images):
                if serving:
                    host.memory(_Rejected).reasons[trial] = why
                raise Failure(self.cause, why)

    def for_image(self) -> HostStep:
        """Only the download, because a sysext goes with the kernel that the image will boot."""
        return replace(self, cache_only=True)

    def stage(self, staging: Staging) -> Release | None:
        if not self.driver:
            return None
        download, host = replace(self, cache_only=True, stopgap=False), Host()
        if isinstance(download.check(host), Drifted):
            download.apply(host)
        return staging.target

    def _swap(self, names: list[str], wanted: dict[str, Path | None]) -> str | None:
        """Returns why the set was taken back."""
        if foreign := [
            name for name, image in wanted.items() if sysext.is_foreign(name, replacing=bool(image))
        ]:
            raise Failure(
                Cause.GPU_CLAIMED,
                f"the extension {foreign[0]} is not a link, so it is not the agent's to move",
            )
        before, noted = {name: sysext.linked(name) for name in wanted}, state.load().sysexts
        # A merge that was interrupted may lack its links in /etc and its libraries in the linker's cache.
        interrupted = state.load().sysexts_before
        if interrupted or before != wanted or not sysext.merged().issuperset(names):
            if self.driver and kernel.has_loaded("nvidia") and before[self.driver] != wanted[self.driver]:
                self.users.unload()
            device_nodes.make_links()
            back = {name: str(image) if image else None for name, image in before.items()}
            back |= interrupted
            untried = {name: "" for name in names if before[name] != wanted[name]}
            state.update(sysexts=noted | untried, sysexts_before=back)
            if defect := self._merge(wanted) or self._defect(names):
                undone = self._merge({name: Path(image) if image else None for name, image in back.items()})
                state.update(sysexts=noted, sysexts_before={})
                return f"{defect}; the previous set {f'failed too: {undone}' if undone else 'is back'}"
        elif defect := self._defect(names):
            return defect
        systemd.set_enabled("systemd-sysext.service", True)
        for source in {self.source, replace(self.source, tag=None)}:
            source.prune()
        kept = {name: version for name, version in noted.items() if name not in wanted}
        state.update(sysexts=kept | {name: self._source(name).edition for name in names}, sysexts_before={})
        return None

    def _merge(self, images: dict[str, Path | None]) -> str | None:
        for name, image in images.items():
            sysext.link(name, image)
        result = sysext.refresh(self.patience)
        return None if result.ok else result.why
