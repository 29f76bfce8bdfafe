"""The descriptions behind the configuration's pages. test_errors.py checks that the pages are up to date."""

import json
import runpy
from pathlib import Path

import jsonschema

PACKAGING = Path(__file__).parent.parent / "packaging"
GENERATE = runpy.run_path(str(PACKAGING / "generate.py"))


def test_every_key_has_a_description():
    undescribed = [key.path for key in GENERATE["keys"]() if not key.description.endswith(".")]

    assert undescribed == []


def test_the_shipped_json_schema_describes_every_key():
    bare = runpy.run_path(str(PACKAGING / "tree/references.py"))["schema"]()

    schema = json.loads(GENERATE["with_descriptions"](bare))

    jsonschema.Draft202012Validator.check_schema(schema)
    sections = [schema, *schema["$defs"].values()]
    undescribed = [
        key
        for section in sections
        for key, value in section["properties"].items()
        if "description" not in value
    ]
    assert undescribed == ["$schema"]
