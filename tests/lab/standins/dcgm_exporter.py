"""DCGM's Prometheus exporter, with idle GPUs."""

import os
import sys
from http.server import ThreadingHTTPServer

from . import flags, nvml, web
from .controls import fault

METRIC = "DCGM_FI_DEV_GPU_UTIL"


def metrics(gpus: list[nvml.Gpu]) -> str:
    lines = [f'{METRIC}{{gpu="{gpu.index}",UUID="{gpu.uuid}",modelName="{gpu.name}"}} 0\n' for gpu in gpus]
    return f"# TYPE {METRIC} gauge\n{''.join(lines)}"


def main() -> None:
    parser = flags.Parser(prog="dcgm-exporter", allow_abbrev=False)
    parser.add_argument("-f", "--collectors", default="/etc/dcgm-exporter/default-counters.csv")
    parser.add_argument("-a", "--address", default=os.environ.get("DCGM_EXPORTER_LISTEN", ":9400"))
    options = parser.parse_args()
    if fault("dcgm-exporter") is not None:
        sys.exit("the lab injected this failure")
    # The real one loads a library from the package that has the host engine.
    if not os.path.exists("/usr/bin/nv-hostengine"):
        sys.exit("the libdcgm.so.4 library was not found")
    if not os.path.isfile(options.collectors):
        sys.exit(f"could not read the metrics file {options.collectors}")
    body = metrics(nvml.discover()[1]).encode()

    class Exporter(web.Handler):
        def do_GET(self) -> None:
            if self.path == "/metrics":
                self.reply(200, body, "text/plain")
            else:
                self.reply(404, b"")

    host, _, port = options.address.rpartition(":")
    ThreadingHTTPServer((host, int(port)), Exporter).serve_forever()


if __name__ == "__main__":
    main()
