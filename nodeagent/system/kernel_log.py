"""Reads the kernel's log, which holds this boot only."""

import os
from collections import deque
from collections.abc import Iterator

PATH = "/dev/kmsg"


def read_available(descriptor: int, rest: bytearray) -> Iterator[tuple[int, str]]:
    """(sequence number, text) of what is there now."""
    while True:
        try:
            if not (data := os.read(descriptor, 65536)):
                return
        except BlockingIOError:
            return
        except BrokenPipeError:  # The ring buffer overtook this reader.
            continue
        *lines, rest[:] = (bytes(rest) + data).split(b"\n")
        del rest[65536:]
        for line in lines:
            head, _, text = line.decode(errors="replace").partition(";")
            if (number := head.partition(",")[2].partition(",")[0]).isdecimal():
                yield int(number[:20]), text.replace("\\x0a", " ")


def records() -> Iterator[tuple[int, str]]:
    """Raises OSError where the log may not be read."""
    descriptor = os.open(PATH, os.O_RDONLY | os.O_NONBLOCK)
    try:
        yield from read_available(descriptor, bytearray())
    finally:
        os.close(descriptor)


def messages(marker: str) -> list[str]:
    """This boot's lines that hold `marker`, as far as the ring buffer still has them."""
    try:
        return list(deque((text for _, text in records() if marker in text), maxlen=50))
    except OSError:
        return []
