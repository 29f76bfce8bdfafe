"""The small formats: OpenPGP packets, protobuf, apt's words and unit files."""

import base64
import hashlib
import shlex
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodeagent.kube import grpc
from nodeagent.model.errors import Cause, Failure, printable
from nodeagent.system.packages import apt, openpgp
from nodeagent.system.packages.repository import Repository, fetch_key
from nodeagent.system.units import systemd


def packet(tag, body):
    return bytes([0xC0 | tag, 255]) + len(body).to_bytes(4) + body


def fingerprint(body):
    return hashlib.sha1(b"\x99" + len(body).to_bytes(2) + body).hexdigest().upper()


def repository(**fields):
    defaults = {"name": "n", "url": "", "suite": "/", "components": (), "key_url": "", "fingerprints": ()}
    return Repository(**defaults | fields)


@given(st.binary(max_size=400), st.booleans())
def test_a_key_smuggled_in_beside_the_pinned_one_is_dropped(tmp_path_factory, material, armoured):
    pinned, other = b"\x04" + material, b"\x04other" + material
    wanted = packet(6, pinned) + packet(13, b"name") + packet(14, b"subkey")
    data = packet(6, other) + wanted + packet(6, other)
    if armoured:
        head, tail = (f"-----{word} PGP PUBLIC KEY BLOCK-----\r\n".encode() for word in ("BEGIN", "END"))
        data = head + b"Version: 1\r\n\r\n" + base64.encodebytes(data) + b"=AAAA\r\n" + tail
    path = tmp_path_factory.getbasetemp() / "key"
    path.write_bytes(data)

    assert fetch_key(repository(key_url=path.as_uri(), fingerprints=(fingerprint(pinned),))) == wanted


def test_a_web_page_in_place_of_a_key_is_untrusted(tmp_path):
    (tmp_path / "key").write_text("<html>Sign in</html>")

    with pytest.raises(Failure, match="not an OpenPGP key"):
        fetch_key(repository(key_url=(tmp_path / "key").as_uri()))


@given(st.binary())
def test_no_bytes_break_the_binary_parsers(data):
    with suppress(ValueError):
        assert sum(map(len, openpgp.keys(data).values())) <= len(data)
    with suppress(grpc.CallFailed):
        assert all(value in data for value in grpc.fields(data, 1, 2))


@given(st.lists(st.lists(st.binary(max_size=20), max_size=4), max_size=4))
def test_protobuf_fields_are_found_among_others(groups):
    others = b"\x18\x96\x01" + b"\x21" + bytes(8) + b"\x2d" + bytes(4)
    inner = [b"".join(b"\x12" + bytes([len(value)]) + value for value in group) + others for group in groups]
    message = others + b"".join(b"\x0a" + bytes([len(body)]) + body for body in inner)

    assert list(grpc.fields(message, 1, 2)) == [value for group in groups for value in group]


@pytest.mark.parametrize(
    ("output", "cause", "transient"),
    [
        (
            "E: Could not get lock /var/lib/dpkg/lock-frontend. It is held by process 7",
            Cause.PACKAGE_LOCK_HELD,
            True,
        ),
        (
            "dpkg: error: dpkg frontend lock was locked by another process with pid 7",
            Cause.PACKAGE_LOCK_HELD,
            True,
        ),
        ("E: Failed to fetch http://a/b.deb  404  Not Found [IP: 10.0.0.1 80]", Cause.DOWNLOAD_FAILED, False),
        ("E: Failed to fetch http://a/b.deb  503  Service Unavailable", Cause.DOWNLOAD_FAILED, True),
        ("E: Failed to fetch http://a/b.deb  Hash Sum mismatch", Cause.DOWNLOAD_FAILED, True),
        (
            "Waiting for cache lock: Could not get lock\ndpkg: error processing a",
            Cause.PACKAGE_INSTALL_FAILED,
            False,
        ),
    ],
)
def test_apts_words_tell_the_cause_and_whether_it_may_pass(output, cause, transient):
    failure = apt.classify(f"Reading package lists...\n{output}\n", Cause.PACKAGE_INSTALL_FAILED)

    assert (failure.cause, failure.transient, failure.message) == (cause, transient, output.splitlines()[-1])


@pytest.mark.parametrize(
    ("name", "ours", "other"),
    [
        ("a.list", "deb [signed-by=/k] http://r/x86_64/ /", "deb https://r/x86_64/more /"),
        (
            "a.sources",
            "Types: deb\nURIs: https://r/x86_64\nSuites: /\n",
            "Types: deb\nURIs: https://other/x86_64",
        ),
    ],
)
def test_the_hosts_own_entry_for_the_same_repository_is_left_out(name, ours, other):
    assert apt.filter_sources(repository(url="https://u:p@r/x86_64"), name, f"{ours}\n{other}") == other


@given(st.lists(st.text(st.characters(codec="ascii", exclude_characters="\0")), min_size=1))
def test_every_word_of_a_command_line_stays_one_word_of_text(words):
    line = systemd.command_line(*words)

    assert "\n" not in line
    assert not {"%", "$"} & set(line.replace("%%", "").replace("$$", ""))
    parsed = shlex.split(line.replace("\\", "\\\\"))
    assert [
        w.replace("%%", "%").replace("$$", "$").encode().decode("unicode_escape") for w in parsed
    ] == words


def test_credentials_and_terminal_controls_never_reach_a_message():
    text = printable("at https://user:p@ss@host/a?sig=token and \x1b[2J")

    assert text == "at https://***@host/a?*** and ?[2J"
