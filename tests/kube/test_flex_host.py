"""Which hosts are AKS Flex Node's."""

import pytest

from nodeagent.kube.distributions import flex
from tests.machines import write_tree

PROGRAM = "opt/unbounded/agent/bin/aks-flex-node"
KUBELET = "usr/lib/systemd/system/kubelet.service"


@pytest.mark.parametrize(
    ("present", "is_flex"),
    [
        ([], False),
        ([PROGRAM], True),
        (["usr/local/bin/aks-flex-node"], True),
        ([PROGRAM, KUBELET], False),
        (["etc/systemd/nspawn/kube2.nspawn", KUBELET], True),
    ],
)
def test_a_flex_host_has_a_machine_or_the_program_and_no_kubelet(tmp_path, present, is_flex):
    write_tree(tmp_path, dict.fromkeys(present, ""))

    assert flex.is_flex_host(tmp_path) == is_flex


def test_a_masked_kubelet_is_not_the_hosts_own(tmp_path):
    write_tree(tmp_path, {"usr/local/bin/aks-flex-node": "", KUBELET: "", "etc/systemd/system/other": ""})
    (tmp_path / "etc/systemd/system/kubelet.service").symlink_to("/dev/null")

    assert flex.is_flex_host(tmp_path)
