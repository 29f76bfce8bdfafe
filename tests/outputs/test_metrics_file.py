"""A failed write of the metrics removes the old figures, and nothing else."""

import os

import pytest

from nodeagent.model.status import blank
from nodeagent.outputs import metrics
from tests.machines import configured
from tests.users import NOBODY, require_root


def publish_in(directory):
    with pytest.raises(OSError, match=r"nodeagent\.prom"):
        metrics.publish(
            configured({"metrics": {"directory": str(directory)}}), blank("ready"), metrics.Counts()
        )


def test_nothing_is_removed_through_another_users_link(tmp_path):
    require_root()
    (tmp_path / "nodeagent.prom").touch()
    (tmp_path / "link").symlink_to(".")
    os.lchown(tmp_path / "link", NOBODY, NOBODY)

    publish_in(tmp_path / "link")

    assert (tmp_path / "nodeagent.prom").exists()


def test_roots_own_link_stays(tmp_path):
    (tmp_path / "directory").mkdir()
    (tmp_path / "nodeagent.prom").symlink_to("directory")

    publish_in(tmp_path)

    assert (tmp_path / "nodeagent.prom").is_symlink()
