"""Makes requests accept the certificates that kubelet and containerd accept."""

import ssl
from typing import Any

import requests
import urllib3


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
    """For one request, because urllib3 loads that request's authority and client key into the context."""

    def __init__(self, verify: str | bool) -> None:
        """`verify` is as for requests: a file of authorities, True for its own file, or False."""
        self._verifies = verify is not False
        self._authorities = verify if isinstance(verify, str) else requests.utils.DEFAULT_CA_BUNDLE_PATH
        super().__init__()

    def init_poolmanager(self, *arguments: Any, **options: Any) -> None:
        super().init_poolmanager(*arguments, ssl_context=_context(self._verifies), **options)

    def proxy_manager_for(self, proxy: str, **options: Any) -> Any:
        options["ssl_context"] = _context(self._verifies)
        if proxy.lower().startswith("https:"):
            context = options["proxy_ssl_context"] = _context(self._verifies)
            try:
                context.load_verify_locations(self._authorities)  # urllib3 loads nothing into this context.
            except OSError as error:
                raise requests.exceptions.SSLError(error) from error
        return super().proxy_manager_for(proxy, **options)
