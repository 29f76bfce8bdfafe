"""Reads the kernel's log, which holds this boot only."""

import os
from collections import deque
from collections.abc import Iterator

PATH = "/dev/kmsg"


def read_available(descriptor: int, rest: bytearray) -> Iterator[tuple[int, str]]:
    """The sequence number and the text of each record that can be read now.

    `rest` carries an incomplete line from one call to the next.
    """
    while True:
        try:
            data = os.read(descriptor, 65536)
        except BlockingIOError:
            return
        except BrokenPipeError:  # The ring buffer overtook this reader.
            continue
        if not data:
            return
        *lines, incomplete = (bytes(rest) + data).split(b"\n")
        rest[:] = incomplete[:65536]
        for line in lines:
            # A record is PRIORITY,SEQUENCE,TIME,FLAGS;TEXT.
            head, _, text = line.decode(errors="replace").partition(";")
            number = head.partition(",")[2].partition(",")[0]
            if number.isdecimal():
                yield int(number[:20]), text.replace("\\x0a", " ")


def records() -> Iterator[tuple[int, str]]:
    """The sequence number and the text of each record. Raises OSError where the log may not be read."""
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
