"""One bounded GET."""

import os
import re
import ssl
import time
from dataclasses import dataclass
from typing import Any

from nodeagent.errors import Cause, Failure


@dataclass(frozen=True)
class Reply:
    status: int
    body: bytes


def get(
    url: str, cause: Cause, *, direct: bool, seconds: float, limit: int = 1 << 20, **options: Any
) -> Reply:
    """A `direct` request follows no redirect and ignores proxies, .netrc and all else in the environment."""
    import requests
    import urllib3

    # The host's own trust store knows its private CAs; the one inside requests does not.
    store = ssl.get_default_verify_paths().cafile
    options.setdefault("verify", store if store and os.path.exists(store) else True)
    deadline = time.monotonic() + seconds
    try:
        with requests.Session() as session:
            session.trust_env = not direct
            with session.get(
                url, timeout=seconds, stream=True, allow_redirects=not direct, **options
            ) as reply:
                body = b""
                while chunk := reply.raw.read1(65536, decode_content=True):
                    body += chunk
                    if len(body) > limit:
                        raise Failure(cause, f"{url} sent more than the limit of {limit >> 10} KiB")
                    if time.monotonic() > deadline:
                        raise requests.Timeout
                return Reply(reply.status_code, body)
    except (requests.Timeout, urllib3.exceptions.ReadTimeoutError):
        raise Failure(cause, f"{url} did not answer in {seconds:g} s", transient=True) from None
    except (OSError, ValueError, urllib3.exceptions.HTTPError) as error:
        # The rest of the text is object addresses, which would make every failure look new.
        found = re.findall(r"\[(?:Errno -?[0-9]+|SSL[^\]]*)\] ([^'\")(]+)", str(error))
        why = found[-1].strip() if found else type(error).__name__
        via = " through the proxy" if isinstance(error, requests.exceptions.ProxyError) else ""
        lasting = isinstance(error, ValueError) or "CERTIFICATE_VERIFY_FAILED" in str(error)
        raise Failure(cause, f"{url}{via}: {why}", transient=not lasting) from None
