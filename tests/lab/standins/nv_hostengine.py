"""DCGM's host engine: it holds NVML open, and accepts connections."""

import os
import signal
import socket
import sys

from . import nvml
from .controls import fault

if __name__ == "__main__":
    if fault("dcgm") is not None:
        sys.exit("Err: Failed to start DCGM Server: the lab injected this failure")
    nvml.discover()
    try:
        server = socket.create_server(("127.0.0.1", 5555))
    except OSError as error:
        sys.exit(f"Err: Failed to start DCGM Server: {error.strerror}")
    print("Started host engine version 4.5.3 using port number: 5555", flush=True)
    if not {"-n", "--no-daemon"} & set(sys.argv) and os.fork():
        os._exit(0)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    while True:
        server.accept()[0].close()
