"""What containerd's files add up to in each of its releases, and how they are edited."""

import tomllib

import pytest

from nodeagent.kube.runtimes.containerd_config import Configuration, Runtimes
from nodeagent.model.errors import Failure
from tests.machines import write_tree

V2, V3 = "io.containerd.grpc.v1.cri", "io.containerd.cri.v1.runtime"
BINARY = "/usr/bin/nvidia-container-runtime"
OLD, NEW = (1, 7, 24), (2, 3, 2)


def site(table, version, extra=""):
    return f"""version = {version}
{extra}
[plugins."{table}".containerd.runtimes.runc] # Ours.
runtime_type = "io.containerd.runc.v2"
base_runtime_spec = "/etc/containerd/spec.json"
[plugins."{table}".containerd.runtimes.runc.options]
SystemdCgroup = true

[metrics]
address = "127.0.0.1:10257"

[plugins."{table}".cni]
bin_dir = "/opt/cni/bin"
"""


def edit(directory, files, release, as_default=True):
    main = write_tree(directory, files) / "config.toml"
    target, text = Configuration(main, release).with_nvidia(BINARY, as_default)
    target.path.write_text(text)
    return str(target.path.relative_to(directory)), text, Configuration(main, release).runtimes()


@pytest.mark.parametrize(
    ("table", "version", "release"),
    [(V2, 2, OLD), (V2, 2, NEW), (V3, 3, NEW), (V3, 2, NEW), (V3, 4, NEW), ("cri", 1, OLD)],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_runtime_joins_the_table_in_use_and_inherits_runcs_settings(
    tmp_path, table, version, release, newline
):
    _, text, runtimes = edit(tmp_path, {"config.toml": site(table, version).replace("\n", newline)}, release)

    data = tomllib.loads(text)
    assert (data["version"], list(data["plugins"])) == (version, [table])
    assert data["plugins"][table]["containerd"]["runtimes"]["nvidia"] == {
        "runtime_type": "io.containerd.runc.v2",
        "base_runtime_spec": "/etc/containerd/spec.json",
        "options": {"SystemdCgroup": True, "BinaryName": BINARY},
    }
    assert (runtimes.default, runtimes.cdi, "# Ours." in text) == ("nvidia", True, True)


@pytest.mark.parametrize(
    "text",
    [
        f'version = 2\n[plugins]\n"{V2}".containerd.default_runtime_name = "runc"\n',
        f'version = 2\n[plugins."{V2}"]\ncontainerd = {{ snapshotter = "overlayfs" }}\n',
        f'version = 2\n[plugins."{V2}".containerd.runtimes.a]\nx = 1\n[debug]\n[plugins."{V2}"]\ny = 1\n'
        f'[plugins."{V2}".containerd]\nz = 1\n',
        'version = 2\n[plugins."io.containerd.internal.v1.opt"]\npath = "/opt"',
    ],
)
def test_any_style_of_toml_can_be_edited(tmp_path, text):
    assert edit(tmp_path, {"config.toml": text}, OLD)[2].default == "nvidia"


def test_in_a_file_with_both_tables_the_runtime_joins_the_one_that_has_the_others(tmp_path):
    _, text, runtimes = edit(tmp_path, {"config.toml": site(V2, 2) + f'[plugins."{V3}"]\nx = 1\n'}, NEW)

    assert "runtimes" not in tomllib.loads(text)["plugins"][V3]["containerd"]
    assert (runtimes.default, list(runtimes.binaries)) == ("nvidia", ["runc", "nvidia"])


def test_with_no_file_one_is_made_that_keeps_runc(tmp_path):
    _, _, runtimes = edit(tmp_path, {}, OLD, as_default=False)

    assert (runtimes.default, runtimes.binaries) == ("runc", {"runc": "runc", "nvidia": BINARY})


@pytest.mark.parametrize(("release", "inherits"), [(OLD, False), (NEW, True)])
def test_an_import_replaces_the_table_on_containerd_1_and_merges_on_2(tmp_path, release, inherits):
    files = {
        "config.toml": site(V2, 2, 'imports = ["conf.d/*.toml"]'),
        "conf.d/10-a.toml": f'[plugins."{V2}"]\nsandbox_image = "a"\n',
        "conf.d/20-b.toml": "[debug]\n",
    }

    name, text, runtimes = edit(tmp_path, files, release)

    assert (name, runtimes.default) == ("conf.d/10-a.toml", "nvidia")
    assert ("SystemdCgroup" in text, "version" in text) == (inherits, False)


@pytest.mark.parametrize("release", [(2, 1, 9), (2, 2, 7), NEW])
def test_conf_d_counts_only_where_a_file_imports_it(tmp_path, release):
    drop_in = f'version = 3\n[plugins."{V3}".containerd]\ndefault_runtime_name = "kata"\n'

    name, _, runtimes = edit(tmp_path, {"config.toml": site(V3, 3), "conf.d/a.toml": drop_in}, release)

    assert (name, runtimes.default) == ("config.toml", "nvidia")


@pytest.mark.parametrize("text", ["", "# Ours.\n", "version = 1\n", '[grpc]\naddress = "/run/c.sock"\n'])
def test_a_file_of_version_1_with_no_plugins_becomes_version_2_where_containerd_would_lose_the_edit(
    tmp_path, text
):
    _, edited, runtimes = edit(tmp_path, {"config.toml": text}, (2, 1, 9))

    data = tomllib.loads(edited)
    assert (data["version"], list(data["plugins"]), runtimes.default) == (2, [V2], "nvidia")
    assert ("# Ours." in edited) == ("# Ours." in text)


def test_one_with_plugins_is_refused_there(tmp_path):
    with pytest.raises(Failure, match="containerd config migrate"):
        edit(tmp_path, {"config.toml": site("cri", 1)}, (2, 1, 9))


@pytest.mark.parametrize(
    ("text", "socket"),
    [
        ("version = 3\n", "/run/containerd/containerd.sock"),
        ('version = 3\n[grpc]\naddress = "/run/a.sock"\n', "/run/a.sock"),
        ("version = 4\n[plugins.'io.containerd.server.v1.grpc']\naddress = '/run/b.sock'\n", "/run/b.sock"),
    ],
)
def test_the_socket_is_found_in_each_version(tmp_path, text, socket):
    assert Configuration(write_tree(tmp_path, {"config.toml": text}) / "config.toml", NEW).socket == socket


@pytest.mark.parametrize(
    ("kind", "key"),
    [
        ("io.containerd.runc.v1", "BinaryName"),
        ("io.containerd.runc.v2", "BinaryName"),
        ("/opt/bin/containerd-shim-runc-v2", "BinaryName"),
        ("io.containerd.runtime.v1.linux", "Runtime"),
    ],
)
def test_nvidias_runtime_is_recognised_behind_every_runc_shim(kind, key):
    assert Runtimes.of("gpu", {"gpu": (kind, {key: BINARY})}, cdi=False).default_is_nvidia


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ("systemd_cgroup = true", "systemd_cgroup"),
        ("containerd.no_pivot = true", "no_pivot"),
        ('containerd.default_runtime_name = "gone"', "gone"),
        ('registry.config_path = "/a"\nregistry.mirrors."b.example".endpoint = ["c"]', "registry.mirrors"),
        ("systemd_cgroup = false", None),
    ],
)
def test_settings_on_which_the_cri_plugin_gives_up_are_named(tmp_path, settings, named):
    main = (
        write_tree(tmp_path, {"config.toml": f'version = 2\n[plugins."{V2}"]\n{settings}\n'}) / "config.toml"
    )

    why = Configuration(main, OLD).why_cri_would_not_load()

    assert named in why if named else why is None


def test_a_default_that_somebody_chose_is_kept(tmp_path):
    kata = f'[plugins."{V3}".containerd]\ndefault_runtime_name = "kata"\n'
    kata += f'[plugins."{V3}".containerd.runtimes.kata]\nruntime_type = "io.containerd.kata.v2"\n'

    assert edit(tmp_path, {"config.toml": site(V3, 3) + kata}, NEW)[2].default == "kata"


def test_agentbakers_runtime_is_recognised_under_its_own_name(tmp_path):
    text = f'version = 2\n[plugins."{V3}".containerd]\ndefault_runtime_name = "nvidia-container-runtime"\n'
    text += f'runtimes.nvidia-container-runtime.options.BinaryName = "{BINARY}"\n'

    runtimes = Configuration(write_tree(tmp_path, {"config.toml": text}) / "config.toml", NEW).runtimes()

    assert runtimes.is_nvidia(runtimes.default)


def test_broken_toml_is_named(tmp_path):
    with pytest.raises(Failure, match=r"config\.toml: .*line 2"):
        edit(tmp_path, {"config.toml": "version = 2\n[plugins\n"}, OLD)
