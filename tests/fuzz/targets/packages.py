"""What package managers and registries give."""

import gzip
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import patch

from nodeagent.azure.registry_identity import ManagedIdentity
from nodeagent.model.errors import Cause, Failure
from nodeagent.nvidia.driver import driverchanges
from nodeagent.nvidia.driver.sysexts import sysext_images
from nodeagent.system import programs
from nodeagent.system.packages import apt, dnf, excludes, history, openpgp
from nodeagent.system.packages.repository import Repository
from nodeagent.system.web import images, oci
from tests.archives import skippable, tar_of, zstd
from tests.fuzz.targets.target import Target, text

REPOSITORY = Repository(name="n", url="https://r.example/x86_64", key_url="", fingerprints=())
KEY = b"\x98\x03\x04ab\xcd\x04name\xce\xff\0\0\0\x01s"


def apt_output(data, _):
    manager = SimpleNamespace(
        repository=REPOSITORY, offline=False, _options=list, _pin=id, _install=lambda _: []
    )
    with patch.object(programs, "run", lambda *_, **__: programs.Result(True, text(data), "")):
        apt.Apt.installed(manager)
        apt.Apt.offered(manager, "nvidia-open", "own")
        apt.Apt.precompiled(manager, "nvidia-open", "6.8.0")
        apt.Apt.simulate(manager, None)
    apt.classify(text(data), Cause.PACKAGE_INSTALL_FAILED)
    assert "https://" not in apt.filter_sources(REPOSITORY, "a.sources", text(data), offline=True)


def dnf_output(data, path):
    dnf.parse_versions("cuda", text(data))
    dnf.parse_transaction(text(data))
    dnf.classify(text(data), Cause.PACKAGE_INSTALL_FAILED)
    if len(data) <= 5000:  # configparser itself takes quadratic time over thousands of broken lines.
        dnf.Dnf._of_host(SimpleNamespace(offline=False), path)


def package_history(data, _):
    assert all(len(parse(text(data)) or "") <= 300 for parse in (history.parse_apt, history.parse_dnf))


def driver_changes(data, _):
    for parse in (driverchanges.in_apt_log, driverchanges.in_dnf_log):
        for removed in (False, True):
            assert parse(text(data), "580.2", removed) is None or b"580.2" in data


def key_file(data, _):
    for fingerprint, key in list(openpgp.keys(data).items())[:2]:
        assert openpgp.keys(openpgp.armoured(key).encode()) == {fingerprint: key}


def registry(data, _):
    reply = SimpleNamespace(status=200, headers={}, checked=lambda: reply, body=lambda _: data)
    client = oci.Client("r.example/a", oci.Access((), ManagedIdentity("")), Cause.SYSEXT_FETCH_FAILED)
    with patch.object(client, "_opened", lambda *_, **__: nullcontext(reply)):
        tags = client.tags()
        chosen = sysext_images.tags_to_try(tags, "3.0", "x86_64")
        assert chosen[0] in tags or len(chosen) == 2
        client.layers("3.0", "amd64")


def image_layer(_, path):
    with images.opened(path, Cause.DOWNLOAD_FAILED, "a") as archive:
        images._find(archive, "/usr/bin/x")


TARGETS = {
    "apt": Target(
        apt_output,
        [
            b"nvidia-open 580.1-1 hold installed\n"
            b"nvidia-open | 580.1-1 | https://r.example/x86_64  Packages\n",
            b"Version: 6.8.0-1\nSize: 1\nDepends: a, nvidia-kernel-common-580 (>= 580.1)\n\n"
            b"Inst a (1)\nRemv b\n",
            b"E: Failed to fetch http://a/b.deb  404  Not Found\ndpkg: error processing a\n",
        ],
    ),
    "dnf": Target(
        dnf_output,
        [
            b"cuda-3:580.1-1.azl3.noarch\nInstalling:\n a noarch 1\n     replacing  b.noarch 1\n\nError: a\n",
            b"[DEFAULT]\na=1\n[base]\nname = A\nbaseurl=https://r.example/a\n  file:/b\n",
        ],
    ),
    "history": Target(
        package_history,
        [
            b"Start-Date: 2025-01-01  02:40:00\nCommandline: /usr/bin/apt upgrade\nRequested-By: a (1000)\n"
            b"Upgrade: b:amd64 (1, 2), libnvidia-compute-580:amd64 (580.1, 580.2)\n",
            b"2025-01-01T02:40:00+0000 SUBDEBUG Upgrade: nvidia-driver-3:580.1-1.el9.x86_64\n",
        ],
    ),
    "driver-changes": Target(
        driver_changes,
        [
            b"Start-Date: 2025-01-01  02:40:00\nCommandline: /usr/bin/apt upgrade\n"
            b"Upgrade: libnvidia-compute-580:amd64 (580.1, 580.2)\nRemove: nvidia-open:amd64 (580.2)\n",
            b"2025-01-01T02:40:00+0000 SUBDEBUG Erase: nvidia-driver-3:580.2-1.el9.x86_64\n",
        ],
    ),
    "openpgp": Target(key_file, [KEY, openpgp.armoured(KEY).encode()], (ValueError,)),
    "oci": Target(
        registry,
        [
            b'{"tags": ["3.0", "v3.0.1-2-azlinux3-x86-64"], "layers": [{"digest": "a", "size": 1}]}',
            b'{"manifests": [{"digest": "sha256:%b", "size": 1, "platform": {"architecture": "amd64"}}]}'
            % (b"a" * 64),
        ],
        (Failure,),
    ),
    "layer": Target(
        image_layer,
        [
            skippable(b"a") + zstd.compress(tar_of({"usr/bin/x": b"x"})),
            zstd.compress(tar_of({"usr/.wh.bin": b""})) + skippable(b"a"),
            gzip.compress(tar_of({"usr/bin/x": b"x"}), mtime=0),
        ],
        (Failure,),
    ),
    "dnf-excludes": Target(
        lambda data, _: excludes.with_listed(text(data), ["a"]),
        [b"[main]\nexcludepkgs = kernel*, b\n  c\n[other]\nexcludepkgs=d\n"],
    ),
}
