"""HTTP with limits: small documents, and large files that resume."""

import hashlib
import os
import re
import ssl
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from nodeagent.errors import Cause, Failure
from nodeagent.host import proxy

_LARGEST_FILE = 8 << 30


class Reply:
    def __init__(self, response: Any, url: str, cause: Cause, seconds: float) -> None:
        self._response, self._url, self._cause = response, url, cause
        self._deadline = time.monotonic() + seconds
        self.status: int = response.status_code
        self.headers: Mapping[str, str] = response.headers

    def checked(self, cause: Cause | None = None) -> "Reply":
        if self.status in (200, 206):
            return self
        passing = self.status in (408, 429) or self.status >= 500
        raise Failure(cause or self._cause, f"{self._url} answered HTTP {self.status}", transient=passing)

    def chunks(self, limit: int) -> Iterator[bytes]:
        while chunk := self._response.raw.read1(1 << 18, decode_content=True):
            if (limit := limit - len(chunk)) < 0:
                raise Failure(self._cause, f"{self._url} sent more than it may")
            yield chunk

    def body(self, limit: int = 1 << 20) -> bytes:
        body = b""
        for chunk in self.chunks(limit):
            body += chunk
            if time.monotonic() > self._deadline:
                raise Failure(self._cause, f"{self._url} answers too slowly", transient=True)
        return body


@contextmanager
def opened(
    url: str, cause: Cause, *, direct: bool = False, seconds: float = 30, **options: Any
) -> Iterator[Reply]:
    """A `direct` request follows no redirect and looks for no proxy. No credential follows elsewhere."""
    import requests
    import urllib3

    # The host's own trust store knows its private CAs; the one inside requests does not.
    store = ssl.get_default_verify_paths().cafile
    options.setdefault("verify", store if store and os.path.exists(store) else True)
    options |= {"allow_redirects": False} if direct else {"proxies": proxy.configured(url)}
    if "Authorization" in options.get("headers", {}):
        options["auth"] = lambda request: request  # Or .netrc would replace it.
    try:
        with requests.Session() as session:
            session.trust_env = not direct
            method = options.pop("method", "POST" if "data" in options else "GET")
            with session.request(method, url, timeout=seconds, stream=True, **options) as response:
                yield Reply(response, url, cause, seconds)
    except (requests.Timeout, urllib3.exceptions.ReadTimeoutError):
        raise Failure(cause, f"{url} did not answer in {seconds:g} s", transient=True) from None
    except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
        # The rest of the text is object addresses, which would make every failure look new.
        found = re.findall(r"\[(?:Errno -?[0-9]+|SSL[^\]]*)\] ([^'\")(]+)", str(error))
        why = "the answer was cut short" if "IncompleteRead" in str(error) else type(error).__name__
        via = " through the proxy" if isinstance(error, requests.exceptions.ProxyError) else ""
        lasting = isinstance(error, ValueError) or "CERTIFICATE_VERIFY_FAILED" in str(error)
        raise Failure(
            cause, f"{url}{via}: {found[-1].strip() if found else why}", transient=not lasting
        ) from None


class Opener(Protocol):
    def __call__(self, *, headers: dict[str, str]) -> Any: ...


def download(
    open_url: Opener, path: Path, cause: Cause, sha256: str | None, size: int = _LARGEST_FILE
) -> None:
    """Goes on from where an earlier attempt ended. The file appears only whole, and verified."""
    partial = path.with_name(f"{path.name}.{sha256 or 'download'}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    have = partial.stat().st_size if partial.exists() else 0
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={have}-"} if have else {})
    with open_url(headers=headers) as reply:
        if reply.status != 416 or not have:  # 416 says that nothing is left to fetch.
            have = have if reply.checked().status == 206 else 0
            with open(partial, "ab" if have else "wb", 0) as file:
                file.writelines(reply.chunks(size - have))
                os.fsync(file.fileno())
    with open(partial, "rb") as content:
        actual = hashlib.file_digest(content, "sha256").hexdigest()
    if sha256 and actual != sha256.lower():
        partial.unlink()
        # A resumed download may have been pieced together from two files.
        raise Failure(
            cause, f"{path.name} has the SHA-256 {actual}, and should have {sha256}", transient=bool(have)
        )
    partial.replace(path)
