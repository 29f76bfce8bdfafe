"""Unary gRPC calls over a Unix socket, and just enough protobuf. grpcio would double the daemon's memory."""

import socket
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

_LIMIT = 16 << 20
_STREAM = 1  # Each connection has one call, on HTTP/2's first stream.
_PREFIX = struct.Struct(">BI")  # Before each gRPC message: whether it is compressed, and its length.

# Protobuf's wire types. A field's key is its number, followed by three bits of wire type.
_VARINT = 0
_FIXED_64 = 1
_LENGTH_DELIMITED = 2
_FIXED_32 = 5


class CallFailed(Exception):
    pass


class TimedOut(CallFailed):
    """Something listens on the socket, and has not answered in time."""


class Refused(CallFailed):
    """The server answered with an error."""

    def __init__(self, path: Path | str, answer: str) -> None:
        super().__init__(f"{path}: {answer}")
        self.answer = answer


def listener(path: Path | str) -> int | None:
    """The pid that listens on the socket (0 if out of sight), or None if nothing accepts a connection."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(2)
        try:
            connection.connect(str(path))
        except (OSError, ValueError):
            return None
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        pid, _uid, _gid = struct.unpack("3i", credentials)
        return int(pid)


def call(path: Path | str, method: str, request: bytes = b"", seconds: float = 5) -> bytes:
    """Send one encoded request and return the encoded answer. Raises CallFailed."""
    from h2 import events
    from h2.connection import H2Connection
    from h2.exceptions import H2Error

    h2 = H2Connection()
    h2.initiate_connection()
    pseudo = {":method": "POST", ":scheme": "http", ":path": method, ":authority": "localhost"}
    h2.send_headers(_STREAM, [*pseudo.items(), ("content-type", "application/grpc"), ("te", "trailers")])
    h2.send_data(_STREAM, _PREFIX.pack(0, len(request)) + request, end_stream=True)
    headers: dict[bytes, bytes] = {}
    body = bytearray()
    ended = False
    deadline = time.monotonic() + seconds
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(seconds)
            connection.connect(str(path))
            while not ended:
                connection.sendall(h2.data_to_send())
                over_limit = len(body) > _LIMIT or time.monotonic() > deadline
                data = b"" if over_limit else connection.recv(65536)
                if not data:
                    raise CallFailed(f"{path} gave no complete answer")
                for event in h2.receive_data(data):
                    if isinstance(event, events.DataReceived):
                        body += event.data
                        h2.acknowledge_received_data(event.flow_controlled_length, _STREAM)
                    elif isinstance(event, events.ResponseReceived | events.TrailersReceived):
                        headers |= dict(event.headers)
                    elif isinstance(event, events.StreamEnded | events.StreamReset):
                        ended = True
    except (TimeoutError, BlockingIOError):  # The second is a queue of connections that nobody accepts.
        raise TimedOut(f"{path}: no answer in {seconds:g} s") from None
    except (OSError, H2Error) as error:
        raise CallFailed(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    if headers.get(b"grpc-status") != b"0":
        raise Refused(path, unquote(headers.get(b"grpc-message", b"the call failed")))
    return bytes(body[_PREFIX.size :])


def is_silent(path: Path | str, method: str, seconds: float) -> bool:
    """Whether the server is frozen or stuck. The kernel takes connections for it, so only a call can tell."""
    try:
        call(path, method, seconds=seconds)
    except CallFailed as error:
        return isinstance(error, TimedOut)
    return False


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """The varint that begins at `at`, and the position after it."""
    value = 0
    for shift, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << (7 * shift)
        if byte < 0x80:
            return value, at + shift + 1
    raise CallFailed("the answer is not protobuf")


def _entries(message: bytes) -> Iterator[tuple[int, bytes | int]]:
    """Each field's number and value. Those of a fixed width are skipped."""
    at = 0
    while at < len(message):
        key, at = _varint(message, at)
        field_number = key >> 3
        wire_type = key & 0b111
        if wire_type in (_FIXED_64, _FIXED_32):
            at += 8 if wire_type == _FIXED_64 else 4
            continue
        value, at = _varint(message, at)
        if wire_type == _VARINT:
            yield field_number, value
        elif wire_type == _LENGTH_DELIMITED and at + value <= len(message):
            yield field_number, message[at : at + value]
            at += value
        else:
            raise CallFailed("the answer is not protobuf")


def fields(message: bytes, *numbers: int) -> Iterator[bytes]:
    """The strings or messages at a path of field numbers, through every repetition on the way."""
    for found, value in _entries(message):
        if found == numbers[0] and isinstance(value, bytes):
            if len(numbers) > 1:
                yield from fields(value, *numbers[1:])
            else:
                yield value


def text(message: bytes, number: int) -> str:
    """A string field. Empty if the message lacks it."""
    return next(fields(message, number), b"").decode(errors="replace")


def number(message: bytes, wanted: int) -> int:
    """An integer, enum or bool field. 0 if the message lacks it."""
    for found, value in _entries(message):
        if found == wanted and isinstance(value, int):
            return value
    return 0


def _encoded_varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def field(number: int, *values: bytes | str | int) -> bytes:
    """Encodes a field, once for each value. A message is its fields, joined."""
    encoded = b""
    for value in values:
        if isinstance(value, int):
            encoded += _encoded_varint(number << 3 | _VARINT) + _encoded_varint(value)
        else:
            data = value.encode(errors="replace") if isinstance(value, str) else value
            encoded += _encoded_varint(number << 3 | _LENGTH_DELIMITED) + _encoded_varint(len(data)) + data
    return encoded
