"""The edit of AgentBaker's drop-in for the device plugin."""

from hypothesis import given
from hypothesis import strategies as st

from nodeagent.features.mig.agentbaker import without_strategy

STRATEGIES = ["--mig-strategy single", "--mig-strategy=mixed"]


def drop_in(flags):
    return f"[Service]\nExecStart=\nExecStart={' '.join(['/usr/bin/nvidia-device-plugin', *flags])}\n"


@given(st.lists(st.sampled_from([*STRATEGIES, "--pass-device-specs", "--config-file /etc/a"])))
def test_only_the_strategy_is_taken_out(flags):
    edited = without_strategy(drop_in(flags))

    settings = "".join(line for line in edited.splitlines(keepends=True) if not line.startswith("#"))
    assert settings == drop_in([flag for flag in flags if flag not in STRATEGIES])
    assert without_strategy(edited) == edited
