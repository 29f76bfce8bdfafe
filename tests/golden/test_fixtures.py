"""What earlier commits wrote still opens. 4025907 is the first release; capture.py adds a fixture."""

import json

import pytest
import yaml

from tests.golden import product
from tests.golden.pinning import FIXTURES, assert_pinned

COMMITS = sorted(path.name for path in FIXTURES.iterdir())
DOCUMENTS = sorted(str(path.relative_to(FIXTURES)) for path in FIXTURES.glob("*/*.json"))


def unpack_bundle(commit, root):
    for name, content in yaml.safe_load((FIXTURES / commit / "bundle.yaml").read_text("utf-8")).items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, dict):
            path.symlink_to(content["link"])
        else:
            path.write_text(content, "utf-8")


def without_new_keys(understood, stored):
    """`understood`, less the keys that were added after `stored` was written."""
    if isinstance(understood, dict) and isinstance(stored, dict):
        return {key: without_new_keys(understood[key], stored[key]) for key in understood if key in stored}
    if isinstance(understood, list) and isinstance(stored, list) and len(understood) == len(stored):
        return list(map(without_new_keys, understood, stored))
    return understood


@pytest.mark.parametrize("name", DOCUMENTS)
def test_a_stored_document_opens_with_every_value(name):
    stored = json.loads((FIXTURES / name).read_bytes())

    understood = product.understood(FIXTURES / name)

    assert without_new_keys(understood, stored) == stored


@pytest.mark.parametrize("commit", COMMITS)
def test_doctor_and_plan_read_a_bundle(tmp_path, commit):
    unpack_bundle(commit, tmp_path)

    findings = product.nodeagent("doctor", "--root", tmp_path, "-ojson")
    as_text = product.nodeagent("doctor", "--root", tmp_path)
    plan = product.nodeagent("plan", "--root", tmp_path)

    assert findings.code == as_text.code == json.loads(findings.stdout)["findings"][0]["code"]
    assert (plan.code, findings.stderr, plan.stderr) == (0, "", "")
    assert_pinned(
        {
            f"bundle-{commit}/doctor.json": findings.stdout,
            f"bundle-{commit}/doctor.txt": as_text.stdout,
            f"bundle-{commit}/plan.txt": plan.stdout,
        }
    )
