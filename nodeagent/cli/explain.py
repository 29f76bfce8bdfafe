from argparse import Namespace

from nodeagent.cli import render
from nodeagent.model.errors import Cause, Failure, causes


def run(options: Namespace) -> int:
    found = causes()
    if options.code:
        asked = options.code.strip().lower().replace("_", "-")
        found = [cause for cause in found if asked in (cause.label, str(cause.code), f"e{cause.code}")]
        if not found:
            raise Failure(Cause.USAGE, f"no error is called {options.code!r}; `nodeagent explain` lists them")
    entries = [{"code": c.code, "name": c.label, "message": c.meaning, "remedy": c.remedy} for c in found]
    lines = [f"E{cause.code} {cause.label}: {cause.meaning}\n  next: {cause.remedy}" for cause in found]
    document: dict[str, object] = {"errors": entries}
    if options.code:
        # A number may have several causes. The first is also at the top, for a script to read directly.
        document = {**entries[0], **document}
    render.report(options.output, document, lines)
    return 0
