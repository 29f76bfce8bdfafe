"""A seeded sample of the crash campaign."""

import pytest

from tests.campaign import trials


def one_kill_or_cut(blows, chance):
    kills = sorted(blow for blow in blows if isinstance(blow, str) and blow.endswith("during"))
    return [chance.choice(kills), blows[-1]]


@pytest.mark.long
@pytest.mark.parametrize("story", ["packages", "mig"])
def test_a_killed_agent_and_a_power_cut_end_as_an_undisturbed_run_does(story):
    outcomes = list(trials.run(story, seed=1, cuts=1, choose=one_kill_or_cut))

    assert [each.problem for each in outcomes if each.problem] == []
    assert {type(each.blow) for each in outcomes if each.struck} == {str, trials.Cut}
