"""Takes credentials out of text that is about to leave the machine."""

import re
from collections.abc import Iterable

from nodeagent.model.errors import printable

_NAMES = r"pass(?:word|wd|phrase)|secret|token|(?:api|access|account)[_-]?key|key-data|credential|user-?data"
# In each pattern, group 1 stays and the rest of the match is the secret.
_PATTERNS = [
    re.compile(pattern, re.I)
    for pattern in (
        r"(-----BEGIN [A-Z ]{0,40}-----)(?s:.*?)(?=-----END|\Z)",
        r"(Authorization[\"']?[ \t]*[=:][ \t]*).+",
        r"(://[^/\s:@]{0,200}:)(?![0-9]+/)[^\s@]{1,300}(?=@)",
        r"(\b(?:Bearer|Basic) +)[\w.~+/=-]{8,}",
        rf"((?:{_NAMES})\w{{0,20}}[\"']?[ \t]*[=:][ \t]*)(?:\"[^\"\n]*\"|'[^'\n]*'|\S+)",
        rf"(--[\w-]{{0,30}}(?:{_NAMES}) +)\S+",
        r"()\beyJ[\w-]{8,}\.[\w.-]+",  # A JSON Web Token.
        r"(_proxy[\"']?[ \t]*=[ \t]*[\"']?)[^\s/@]+(?=@)",  # An address with no scheme.
    )
]
_SHORTEST = 6  # A known value that is shorter is not replaced.


def scrub(text: str, known: Iterable[str] = ()) -> str:
    """The text with *** for each credential. `known` are values that are secret wherever they appear."""
    for value in sorted(known, key=len, reverse=True):
        if len(value) >= _SHORTEST:
            text = text.replace(value, "***")
    for pattern in _PATTERNS:
        text = pattern.sub(r"\1***", text)
    return printable(text)
