"""The help, the configuration's schema, the error table and the manifests are as pinned."""

import json

import pytest

from tests.golden import product
from tests.golden.pinning import as_json, as_yaml, assert_pinned

USAGE_ERRORS = [
    "explain no-such-error",
    "plan --sku Standard_NC6 --os windows",
    "plan --sku a/b --os debian-12",
    "plan --root /no/such/directory",
    "doctor --root /no/such/directory",
    "doctor --root /no/such/directory --timeout soon",
]


def described(parser):
    """A parser as data, because argparse lays its help out differently in each release of Python."""
    document = {"description": parser.description, "abbreviations": parser.allow_abbrev}
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for entry in action._choices_actions:
                document[entry.dest] = {"summary": entry.help} | described(action.choices[entry.dest])
        elif action.dest not in ("help", "version"):
            fields = {
                "help": action.help,
                "kind": type(action).__name__.strip("_").removesuffix("Action"),
                "value": action.metavar,
                "nargs": action.nargs or None,
                "choices": list(action.choices) if action.choices else None,
                "default": action.default,
                "required": action.required or None,
            }
            name = ", ".join(action.option_strings) or action.metavar
            document[name] = {key: value for key, value in fields.items() if value is not None}
        else:
            document[", ".join(action.option_strings)] = "built in"
    return document


def output_of(*words):
    result = product.nodeagent(*words)
    assert result.code == 0, result
    return result.stdout


def test_the_commands_and_their_flags():
    assert_pinned({"help.yaml": as_yaml(described(product.parser()))})


def test_the_configurations_schema():
    assert_pinned({"config.schema.json": product.schema()})


def test_the_error_table():
    assert_pinned(
        {
            "explain.json": output_of("explain", "-ojson"),
            "explain-one.json": output_of("explain", "E84", "-ojson"),
            "explain-one.txt": output_of("explain", "gpu-lost"),
        }
    )


def test_usage_errors():
    answers = {}
    for command in USAGE_ERRORS:
        as_text = product.nodeagent(*command.split())
        as_document = product.nodeagent(*command.split(), "-ojson")
        answers[command] = {"exit": as_text.code, "stderr": as_text.stderr} | json.loads(as_document.stdout)

    assert_pinned({"usage-errors.yaml": as_yaml(answers)})


@pytest.mark.parametrize(
    ("name", "flags", "domains"),
    [
        ("manifests-v1.yaml", "--api-version=v1", {}),
        ("manifests-v1beta2.yaml", "--api-version=v1beta2", {"enabled": True, "namespace": "gpus"}),
        ("manifests-v1beta1.json", "--api-version=v1beta1 --compute-domains -ojson", {}),
    ],
)
def test_the_manifests(tmp_path, name, flags, domains):
    config = tmp_path / "config.json"
    config.write_text(as_json({"draDriver": {"computeDomains": domains}}))

    assert_pinned({name: output_of("manifests", "--config", config, *flags.split())})
