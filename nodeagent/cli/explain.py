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
    # A number may have several causes. The first stands at the top, so that a script can read one directly.
    render.report(options.output, (entries[0] if options.code else {}) | {"errors": entries}, lines)
    return 0
