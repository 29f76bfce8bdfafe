"""Golden files, which pin what users and later releases see.

`expected/` holds today's outputs, and `make golden` rewrites it. `fixtures/` holds files that earlier commits
wrote. Those are inputs, and are never rewritten.
"""
