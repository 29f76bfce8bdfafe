"""The transport for requests: one deadline for a whole answer, and the certificates that Go accepts."""

import io
import ssl
import time
from http.client import HTTPResponse
from typing import Any

import requests
import urllib3


class _Paced(io.RawIOBase):
    """Makes a socket's timeout one for the whole answer. By itself it starts again with every byte."""

    def __init__(self, sock: Any, stream: Any) -> None:
        self._socket = sock
        self._stream = stream
        self._seconds = sock.gettimeout()
        self.renew()

    def renew(self) -> None:
        self._deadline = time.monotonic() + self._seconds

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> Any:
        seconds_left = self._deadline - time.monotonic()
        if seconds_left <= 0:
            raise TimeoutError
        self._socket.settimeout(seconds_left)
        return self._stream.readinto(buffer)

    def close(self) -> None:
        self._stream.close()
        super().close()


class _PacedResponse(HTTPResponse):
    """An answer with a deadline. http.client also reads a proxy's answer to CONNECT with this class."""

    def __init__(self, sock: Any, *arguments: Any, **options: Any) -> None:
        super().__init__(sock, *arguments, **options)
        self.pace = _Paced(sock, self.fp.detach())
        self.fp = io.BufferedReader(self.pace)


class _HttpConnection(urllib3.connection.HTTPConnection):
    response_class = _PacedResponse


class _HttpsConnection(urllib3.connection.HTTPSConnection):
    response_class = _PacedResponse


class _HttpPool(urllib3.HTTPConnectionPool):
    ConnectionCls = _HttpConnection


class _HttpsPool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _HttpsConnection


_POOLS = {"http": _HttpPool, "https": _HttpsPool}


def _context(verifies: bool) -> ssl.SSLContext:
    """A context that checks the chain, the dates and the name, and not the letter of RFC 5280.

    From Python 3.13, urllib3 also demands key identifiers and key usage, which the authorities of older
    clusters and of many proxies lack. As in Go, an authority that is trusted need not be a root.
    """
    context = urllib3.util.create_urllib3_context(cert_reqs=ssl.CERT_REQUIRED if verifies else ssl.CERT_NONE)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return context


class Adapter(requests.adapters.HTTPAdapter):
    """An adapter for one request only: urllib3 loads its authority and client key into the context."""

    def __init__(self, verify: str | bool) -> None:
        """`verify` is as for requests: a file of authorities, True for its own file, or False."""
        self._verifies = verify is not False
        self._authorities = verify if isinstance(verify, str) else requests.utils.DEFAULT_CA_BUNDLE_PATH
        super().__init__()

    def init_poolmanager(self, *arguments: Any, **options: Any) -> None:
        super().init_poolmanager(*arguments, ssl_context=_context(self._verifies), **options)
        self.poolmanager.pool_classes_by_scheme = _POOLS

    def proxy_manager_for(self, proxy: str, **options: Any) -> Any:
        options["ssl_context"] = _context(self._verifies)
        if proxy.lower().startswith("https:"):
            context = _context(self._verifies)
            options["proxy_ssl_context"] = context
            try:
                context.load_verify_locations(self._authorities)  # urllib3 loads nothing into this context.
            except OSError as error:
                raise requests.exceptions.SSLError(error) from error
        manager = super().proxy_manager_for(proxy, **options)
        if isinstance(manager, urllib3.ProxyManager):  # A SOCKS proxy needs its own connections.
            manager.pool_classes_by_scheme = _POOLS
        return manager
