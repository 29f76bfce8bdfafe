"""Tries cuInit, and prints one JSON object. It runs in a process of its own, because a call can hang."""

import ctypes
import json
import os


def cuda() -> dict[str, object]:
    # With an MPS daemon in reach, cuInit would ask it for a server of root's, and so end the users' server.
    os.environ["CUDA_MPS_PIPE_DIRECTORY"] = os.devnull
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        return {"error": -1, "text": str(error)}
    code = library.cuInit(0)
    name = ctypes.c_char_p()
    if code:
        library.cuGetErrorName(code, ctypes.byref(name))
    return {"error": code, "text": f"cuInit returned {code} ({(name.value or b'unknown').decode()})"}


if __name__ == "__main__":
    print(json.dumps(cuda()), flush=True)
    os._exit(0)  # The library's exit handlers can hang too.
