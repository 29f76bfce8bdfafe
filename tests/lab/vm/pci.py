"""A PCI device with NVIDIA's ids, behind qemu's x-pci-proxy-dev. It has a configuration space and no more."""

import socket
import struct
from contextlib import suppress

# From qemu's include/hw/remote/mpqemu-link.h.
HEADER, ACCESS = struct.Struct("<i4xQ"), struct.Struct("<IIi")
SYNC_MEMORY, REPLY, WRITE, READ, SET_IRQFD = 0, 1, 2, 3, 6
COMMAND_REGISTER = 4


def h100() -> bytearray:
    space = bytearray(4096)
    struct.pack_into("<HH", space, 0x00, 0x10DE, 0x2330)
    struct.pack_into("<BBH", space, 0x08, 0xA1, 0, 0x0302)
    struct.pack_into("<HH", space, 0x2C, 0x10DE, 0x16C1)
    return space


def serve(link: socket.socket, space: bytearray) -> None:
    """Answers until qemu ends."""
    with link, suppress(ConnectionError), link.makefile("rb") as messages:
        while header := messages.read(HEADER.size):
            kind, size = HEADER.unpack(header)
            body, answer = messages.read(size), 0
            if kind in (SYNC_MEMORY, SET_IRQFD):
                continue
            if kind in (READ, WRITE):
                offset, value, width = ACCESS.unpack_from(body)
                if kind == READ:
                    answer = int.from_bytes(space[offset : offset + width], "little")
                elif offset == COMMAND_REGISTER:
                    struct.pack_into("<H", space, offset, value & 0xFFFF)
            link.sendall(HEADER.pack(REPLY, 8) + struct.pack("<Q", answer))
