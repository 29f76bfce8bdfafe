"""From the steps to the milestone `fit`, the Node's condition and its label."""

import pytest

from nodeagent.model.errors import Cause, Failure
from nodeagent.model.status import blank, fitness_of
from nodeagent.outputs import fit_label, node


def status_with(ready, fit):
    """Each step is given as its state, or as the cause of its failure. None leaves it out."""
    status = blank("starting")
    for milestone, given, failed in (("ready", ready, "failed"), ("fit", fit, "warning")):
        error = Failure(given, "why").document() if isinstance(given, Cause) else None
        if given:
            status["steps"].append(
                {"milestone": milestone, "state": failed if error else given, "error": error}
            )
    status["error"] = status["steps"][0]["error"]
    return status


@pytest.mark.parametrize(
    ("ready", "fit", "is_fit", "condition", "label"),
    [
        ("done", "done", True, "True ChecksPassed", True),
        ("done", Cause.UNFIT, False, "False Unfit", False),
        ("waiting", Cause.UNFIT, False, "False Unfit", False),
        (Cause.GPU_LOST, "done", False, "False GpuLost", False),
        (Cause.CANARY_FAILED, "done", False, "False CanaryFailed", False),
        (Cause.KUBELET_DOWN, "done", False, "False KubeletDown", "kept"),
        (Cause.KUBELET_HUNG, Cause.UNFIT, False, "False KubeletHung", False),
        ("waiting", "done", None, "Unknown InProgress", "kept"),
        ("done", "waiting", None, "Unknown InProgress", "kept"),
        (
            "done",
            None,
            None,
            "Unknown InProgress",
            "kept",
        ),  # The daemon of an earlier release checks nothing.
    ],
)
def test_a_node_is_fit_only_if_it_is_ready_and_its_checks_have_passed(ready, fit, is_fit, condition, label):
    status = status_with(ready, fit)

    labels = [fit_label.value_after(status, before) for before in (False, True)]

    assert fitness_of(status) is is_fit
    assert " ".join(node.fit_condition_of(status)[:2]) == condition
    assert labels == ([False, True] if label == "kept" else [label, label])
