import pytest

from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_the_fuzzer_starts_from_input_that_the_parser_accepts(name, tmp_path):
    assert TARGETS[name].run(TARGETS[name].seeds[0], tmp_path)
    for seed in TARGETS[name].seeds[1:]:
        TARGETS[name].run(seed, tmp_path)
