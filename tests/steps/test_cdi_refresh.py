"""The toolkit's refresh units, whose failure does no harm while the specification is right."""

import pytest

from nodeagent.engine.attempt import converge
from nodeagent.model.errors import Cause, Failure
from nodeagent.nvidia.container import cdi
from nodeagent.nvidia.host import Host
from nodeagent.system.units import systemd


def test_a_refresh_unit_that_fails_again_once_cleared_is_only_a_warning(monkeypatch):
    monkeypatch.setattr(cdi.CdiSpec, "_staleness", lambda *_: None)
    monkeypatch.setattr(systemd, "unit", lambda name: systemd.Unit(name, True, "failed", "failed", False))
    monkeypatch.setattr(systemd, "reset_failed", lambda _: None)

    with pytest.raises(Failure) as raised:
        converge(cdi.CdiSpec(id="cdi", summary="CDI specification", nvml_seconds=1), Host())

    assert (raised.value.cause, raised.value.severity) == (Cause.CDI_FAILED, "warning")
