"""Picks pinned keys out of a key file (RFC 9580), because a node may have no gpg."""

import base64
import hashlib
import re
from collections.abc import Iterator

_PUBLIC_KEY = 6
_ARMOUR = re.compile(
    rb"-----BEGIN PGP PUBLIC KEY BLOCK-----((?:(?!-----BEGIN|-----END).)*+)-----END", re.DOTALL
)


def _unarmoured(data: bytes) -> bytes:
    blocks = [
        b"".join(
            line for line in map(bytes.strip, block.splitlines()) if b":" not in line and line[:1] != b"="
        )
        for block in _ARMOUR.findall(data)
    ]
    # A line that begins with "=" is the checksum or bare padding, so the padding is put back here.
    return b"".join(base64.b64decode(block + b"==") for block in blocks) if blocks else data


def _packets(data: bytes) -> Iterator[tuple[int, bytes, bytes]]:
    """The tag, the body and the whole of each packet."""
    at = 0
    while at < len(data):
        first, second, third = data[at : at + 3].ljust(3, b"\0")
        if not first & 0x80:
            raise ValueError("it is not an OpenPGP key")
        if not first & 0x40 and first & 3 != 3:
            tag, start = (first >> 2) & 15, at + 1 + (1 << (first & 3))
            length = int.from_bytes(data[at + 1 : start])
        elif first & 0x40 and second < 192:
            tag, start, length = first & 63, at + 2, second
        elif first & 0x40 and second < 224:
            tag, start, length = first & 63, at + 3, ((second - 192) << 8) + third + 192
        elif first & 0x40 and second == 255:
            tag, start, length = first & 63, at + 6, int.from_bytes(data[at + 2 : at + 6])
        else:
            raise ValueError("it has a packet of no fixed length")
        if start + length > len(data):
            raise ValueError("it is cut short")
        yield tag, data[start : start + length], data[at : start + length]
        at = start + length


def keys(data: bytes) -> dict[str, bytes]:
    """Each primary key by fingerprint, with its subkeys and signatures. Raises ValueError."""
    found: dict[str, list[bytes]] = {}
    fingerprint = None
    for tag, body, whole in _packets(_unarmoured(data)):
        if tag == _PUBLIC_KEY:
            if body[:1] != b"\x04" or len(body) > 0xFFFF:
                raise ValueError("it holds a key that is not of version 4")
            fingerprint = hashlib.sha1(b"\x99" + len(body).to_bytes(2) + body).hexdigest().upper()
        if fingerprint is None:
            raise ValueError("it does not begin with a public key")
        found.setdefault(fingerprint, []).append(whole)
    return {fingerprint: b"".join(packets) for fingerprint, packets in found.items()}


def armoured(data: bytes) -> str:
    """The form that rpm reads."""
    checksum = 0xB704CE
    for byte in data:
        checksum ^= byte << 16
        for _ in range(8):
            checksum = (checksum << 1) ^ (0x1864CFB if checksum & 0x800000 else 0)
    body = base64.encodebytes(data).decode() + "=" + base64.b64encode(checksum.to_bytes(3)).decode()
    return f"-----BEGIN PGP PUBLIC KEY BLOCK-----\n\n{body}\n-----END PGP PUBLIC KEY BLOCK-----\n"
