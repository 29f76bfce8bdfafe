"""HTTP with limits: small documents, and large files that resume."""

import hashlib
import io
import os
import re
import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import urlsplit

from nodeagent.model.errors import Cause, Failure
from nodeagent.system.web import proxy

LARGEST_FILE = 8 << 30
_SECONDS = 30
_STRIDE = 1 << 20  # So much of a file earns it the time limit anew.


class Reply:
    def __init__(self, response: Any, url: str, cause: Cause) -> None:
        self._raw, self._url, self._cause = response.raw, url, cause
        self.status: int = response.status_code
        self.headers: Mapping[str, str] = response.headers
        self.from_elsewhere = len({urlsplit(each.url).netloc for each in (*response.history, response)}) > 1

    def checked(self, cause: Cause | None = None) -> "Reply":
        if self.status in (200, 206):
            return self
        passing = self.status in (408, 429) or self.status >= 500
        raise Failure(cause or self._cause, f"{self._url} answered HTTP {self.status}", transient=passing)

    def chunks(self, limit: int, *, patient: bool = True) -> Iterator[bytes]:
        size = 0
        while chunk := self._raw.read1(1 << 18, decode_content=True):
            if (size := size + len(chunk)) > limit:
                raise Failure(self._cause, f"{self._url} sent more than it may")
            if patient and size % _STRIDE < len(chunk):
                self._raw._original_response.pace.renew()
            yield chunk

    def body(self, limit: int = 1 << 20) -> bytes:
        body = io.BytesIO()
        body.writelines(self.chunks(limit, patient=False))
        return body.getvalue()


@contextmanager
def opened(
    url: str, cause: Cause, *, direct: bool = False, seconds: float | None = None, **options: Any
) -> Iterator[Reply]:
    """A `direct` request follows no redirect and looks for no proxy. No credential follows elsewhere."""
    import requests
    import urllib3

    from nodeagent.system.web.adapter import Adapter

    seconds = seconds or _SECONDS
    # requests would read all of a redirect's body into memory, even where it does not follow.
    options["hooks"] = {"response": lambda response, **_: response.close() if response.is_redirect else None}
    # The host's own trust store knows its private CAs; the one inside requests does not.
    store = ssl.get_default_verify_paths().cafile
    options.setdefault("verify", store if store and os.path.exists(store) else True)
    options |= {"allow_redirects": False} if direct else {"proxies": proxy.configured(url)}
    if "Authorization" in options.get("headers", {}):
        options["auth"] = lambda request: request  # Or .netrc would replace it.
    try:
        with requests.Session() as session:
            session.trust_env, session.max_redirects = not direct, 10
            adapter = Adapter(options["verify"])
            session.mount("https://", adapter)
            session.mount("http://", adapter)  # Its proxy may speak TLS.
            method = options.pop("method", "POST" if "data" in options else "GET")
            try:
                response = session.request(method, url, timeout=seconds, stream=True, **options)
            except ValueError as error:  # requests lets some through, such as that of a bad Location.
                raise Failure(cause, f"{url}: a bad address or header ({type(error).__name__})") from None
            with response:
                yield Reply(response, url, cause)
    except (requests.Timeout, urllib3.exceptions.ReadTimeoutError):
        raise Failure(cause, f"{url} did not answer in {seconds:g} s", transient=True) from None
    except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
        # The rest of the text is object addresses, which would make every failure look new.
        found = re.findall(r"\[(?:Errno -?[0-9]+|SSL[^\]]*)\] ([^'\")(]+)", str(error))
        why = "the answer was cut short" if "IncompleteRead" in str(error) else type(error).__name__
        via = " through the proxy" if isinstance(error, requests.exceptions.ProxyError) else ""
        lasting = "CERTIFICATE_VERIFY_FAILED" in str(error)
        raise Failure(
            cause, f"{url}{via}: {found[-1].strip() if found else why}", transient=not lasting
        ) from None


class Opener(Protocol):
    def __call__(self, *, headers: dict[str, str]) -> Any: ...


def download(
    open_url: Opener, path: Path, cause: Cause, sha256: str | None, size: int = LARGEST_FILE
) -> None:
    """Goes on from where an earlier attempt ended. The file appears only whole, and verified."""
    partial = path.with_name(f"{path.name}.{sha256 or 'download'}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    have = partial.stat().st_size if partial.exists() else 0
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={have}-"} if have else {})
    with open_url(headers=headers) as reply:
        if reply.status != 416 or not have:  # 416 says that nothing is left to fetch.
            have = have if reply.checked().status == 206 else 0
            try:
                with open(partial, "ab" if have else "wb") as file:
                    file.writelines(reply.chunks(min(size, LARGEST_FILE) - have))
                    file.flush()
                    os.fsync(file.fileno())
            except (Failure, OSError):  # Too much for its limit or for the disk, which must not stay full.
                partial.unlink(missing_ok=True)
                raise
        whole = reply.headers.get("Content-Range", "").endswith(f"/{partial.stat().st_size}")
        if reply.status != 200 and not (sha256 or whole):
            partial.unlink()
            raise Failure(cause, f"the pieces of {path.name} do not add up to its size", transient=True)
    with open(partial, "rb") as content:
        actual = hashlib.file_digest(content, "sha256").hexdigest()
    if sha256 and actual != sha256.lower():
        partial.unlink()
        # A resumed download may have been pieced together from two files.
        raise Failure(
            cause, f"{path.name} has the SHA-256 {actual}, and should have {sha256}", transient=bool(have)
        )
    partial.replace(path)
