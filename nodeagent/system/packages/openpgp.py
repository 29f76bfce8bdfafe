"""Picks pinned keys out of a key file (RFC 9580), because a node may have no gpg."""

import base64
import hashlib
import re
from collections.abc import Iterator

_PUBLIC_KEY = 6  # A packet's tag.
# The bits of a packet's first byte.
_ALWAYS_SET = 0x80
_NEW_FORMAT = 0x40

_CRC24_START = 0xB704CE
_CRC24_POLYNOMIAL = 0x1864CFB
_ARMOUR = re.compile(
    rb"-----BEGIN PGP PUBLIC KEY BLOCK-----((?:(?!-----BEGIN|-----END).)*+)-----END", re.DOTALL
)


def _unarmoured(data: bytes) -> bytes:
    blocks = _ARMOUR.findall(data)
    if not blocks:
        return data
    decoded = []
    for block in blocks:
        lines = [line.strip() for line in block.splitlines()]
        # A line with a colon is a header.
        body = b"".join(line for line in lines if b":" not in line and not line.startswith(b"="))
        # A line that begins with "=" is the checksum or bare padding, so the padding is put back here.
        decoded.append(base64.b64decode(body + b"=="))
    return b"".join(decoded)


def _header(data: bytes, at: int) -> tuple[int, int, int]:
    """The tag of the packet at `at`, where its body starts, and the body's length (RFC 9580, section 4.2)."""
    first, second, third = data[at : at + 3].ljust(3, b"\0")
    if not first & _ALWAYS_SET:
        raise ValueError("it is not an OpenPGP key")
    if first & _NEW_FORMAT:
        tag = first & 0x3F
        if second < 192:  # The length takes one byte.
            return tag, at + 2, second
        if second < 224:  # Two bytes.
            return tag, at + 3, ((second - 192) << 8) + third + 192
        if second == 255:  # The next four bytes.
            return tag, at + 6, int.from_bytes(data[at + 2 : at + 6])
    else:
        tag = (first >> 2) & 0x0F
        length_type = first & 0x03
        if length_type != 3:  # Types 0, 1 and 2 have a length of 1, 2 and 4 bytes.
            start = at + 1 + 2**length_type
            return tag, start, int.from_bytes(data[at + 1 : start])
    raise ValueError("it has a packet of no fixed length")


def _packets(data: bytes) -> Iterator[tuple[int, bytes, bytes]]:
    """The tag, the body and the whole of each packet."""
    at = 0
    while at < len(data):
        tag, start, length = _header(data, at)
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
    """The keys in ASCII armour, which is the form that rpm reads."""
    checksum = _CRC24_START
    for byte in data:
        checksum ^= byte << 16
        for _ in range(8):
            checksum = (checksum << 1) ^ (_CRC24_POLYNOMIAL if checksum & 0x800000 else 0)
    body = base64.encodebytes(data).decode() + "=" + base64.b64encode(checksum.to_bytes(3)).decode()
    return f"-----BEGIN PGP PUBLIC KEY BLOCK-----\n\n{body}\n-----END PGP PUBLIC KEY BLOCK-----\n"
