"""conda.py lock | install DIR: conda-forge's CPython, pinned by hash in requirements/python.lock."""

import asyncio
import os
import sys
from pathlib import Path

import rattler

LOCK = Path(__file__).resolve().parents[2] / "requirements/python.lock"
PLATFORMS = ("linux-64", "linux-aarch64")
# The oldest systems that the packages must run on. Some builds of SQLite would bring 35 MB of ICU.
SYSTEM = {"__glibc": "2.34", "__linux": "5.14", "__unix": "0"}
SPECS, CONSTRAINTS = ["python 3.13.* *_cp313"], ["icu <0a0"]


async def solve(platform: str, specs: list[str], **options: object) -> list[rattler.RepoDataRecord]:
    system = [
        rattler.GenericVirtualPackage(
            rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
        )
        for name, version in SYSTEM.items()
    ]
    return await rattler.solve(
        ["conda-forge"], specs, platforms=[platform, "noarch"], virtual_packages=system, **options
    )


def line(platform: str, record: rattler.RepoDataRecord) -> str:
    return f"{platform} {record.name.normalized} {record.version} {record.build} {record.sha256.hex()}"


async def lock() -> None:
    lines = [
        line(platform, r)
        for platform in PLATFORMS
        for r in await solve(platform, SPECS, constraints=CONSTRAINTS)
    ]
    LOCK.write_text("\n".join(sorted(lines)) + "\n")


async def install(directory: Path) -> None:
    platform = str(rattler.Subdir.current())
    locked = {text for text in LOCK.read_text().splitlines() if text.split()[0] == platform}
    if not locked:
        sys.exit(f"{LOCK.name} has nothing for {platform}; add it to PLATFORMS and run `make lock`")
    records = await solve(platform, ["{1} =={2} {3}".format(*text.split()) for text in locked])
    if strangers := {line(platform, record) for record in records} - locked:
        sys.exit(f"not in {LOCK.name}: {', '.join(strangers)}")
    # The paths that are compiled in, such as OpenSSL's configuration, must be those of the installed tree.
    await rattler.install(
        records,
        directory,
        cache_dir=directory.with_name("conda-cache"),
        alternative_target_prefix="/usr/lib/nodeagent",
        show_progress=False,
    )


if __name__ == "__main__":
    asyncio.run(lock() if sys.argv[1] == "lock" else install(Path(sys.argv[2]).absolute()))
    os._exit(0)  # rattler's threads can crash an interpreter that is shutting down.
