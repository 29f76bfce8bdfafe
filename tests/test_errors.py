import runpy
from pathlib import Path

from nodeagent.model.errors import Cause

SHARED_WITH_AGENTBAKER = {
    4,
    9,
    10,
    34,
    83,
    84,
    85,
    86,
    87,
    99,
    123,
    129,
    211,
    212,
    224,
    227,
    228,
    229,
    231,
    232,
    234,
}
FREE_IN_AGENTBAKER = {
    *(*range(16, 20), 40, 46, 47, *range(54, 60), 63, 79, 81, 82, 88, 89, 92, 93, 94, 97),
    *(*range(104, 111), 114, *range(246, 255)),
}


def test_numbers_are_agentbakers_own_or_those_that_it_leaves_free():
    numbers = {cause.code for cause in Cause} - {1, 2, 78}

    assert numbers - FREE_IN_AGENTBAKER == SHARED_WITH_AGENTBAKER


def test_the_catalog_and_the_errors_page_are_what_make_generate_writes():
    generated = runpy.run_path(str(Path(__file__).parent.parent / "packaging/generate.py"))["FILES"]

    for path, render in generated.items():
        assert path.read_text(encoding="utf-8") == render()
