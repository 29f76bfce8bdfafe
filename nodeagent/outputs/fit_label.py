"""The value of the label `nodeagent/fit`, which is the last verdict of this boot.

A kubelet that starts checks the node selectors of the running pods again, and ends those that no longer
match. So a restart of the agent or of kubelet must not make the label false, even for a moment.
"""

from contextlib import suppress

from nodeagent.model import paths
from nodeagent.model.errors import Cause
from nodeagent.model.status import Status, outcome
from nodeagent.system import files

_OF_KUBELET = (Cause.KUBELET_DOWN.label, Cause.KUBELET_HUNG.label)


def value_after(status: Status, before: bool) -> bool:
    result = outcome(status, "fit")
    if not isinstance(result, dict):
        return result or before
    has_failed_a_check = any(step["milestone"] == "fit" and step["error"] for step in status["steps"])
    return before and result["name"] in _OF_KUBELET and not has_failed_a_check


class FitLabel:
    def __init__(self) -> None:
        self._value = paths.WAS_FIT.exists()

    def value(self, status: Status) -> bool:
        value = value_after(status, self._value)
        if value != self._value:
            self._value = value
            with suppress(OSError):  # The next daemon then begins with the older value.
                if value:
                    files.write(paths.WAS_FIT, "")
                else:
                    paths.WAS_FIT.unlink(missing_ok=True)
        return value
