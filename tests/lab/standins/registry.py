"""Stands before the real registry, to log requests and to spoil answers."""

import time
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPResponse

from . import web
from .controls import called, fault


class Front(web.Handler):
    def do_GET(self) -> None:
        part = self.headers.get("Range", "")
        called(f"registry {self.command} {self.path} {part}".strip())
        value = fault("registry")
        if value not in (None, "corrupt", "truncate"):
            self.reply(int(value or 500), b"")
            return
        answer, body = self.forward()
        if "/blobs/" in self.path and answer.status < 300:
            if value == "corrupt":
                body = web.corrupt(body)
            elif value == "truncate" and not part:
                body, self.close_connection = body[: len(body) // 2], True
        with suppress(ConnectionError):
            self.send_response_only(answer.status)
            for name, text in answer.getheaders():
                if name != "Transfer-Encoding":
                    self.send_header(name, text)
            if answer.chunked:
                self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    do_HEAD = do_GET

    def forward(self) -> tuple[HTTPResponse, bytes]:
        # The registry starts with this server, and does not say when it listens.
        for _ in range(300):
            with suppress(ConnectionRefusedError), closing(HTTPConnection("127.0.0.1", 5001)) as registry:
                registry.request(self.command, self.path, headers=self.headers)
                answer = registry.getresponse()
                return answer, answer.read()
            time.sleep(0.1)
        raise TimeoutError("the registry does not listen")


if __name__ == "__main__":
    web.serve(Front)
