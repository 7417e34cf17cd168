import json

from jsonschema import Draft202012Validator

from broker.tools.catalogue import OWN_TOOLS
from broker_adapters.loop.schemas import without_references

TEXT = {"type": "string"}


def test_the_brokers_own_tools_have_valid_schemas_with_no_references():
    for tool in OWN_TOOLS:
        schema = without_references(tool.spec.parameters)
        Draft202012Validator.check_schema(schema)
        assert "$ref" not in json.dumps(schema)
        assert schema["properties"].keys() == tool.spec.parameters.get("properties", {}).keys()


def test_references_are_written_out_but_names_and_values_are_no_keywords():
    properties = {
        "definitions": {"$ref": "#/definitions/a~1b", "description": "Ours."},
        "self": {"$ref": "#"},
        "lost": {"$ref": "https://example.com/other.json", "default": {"$ref": "kept"}},
    }
    assert without_references({"type": "object", "definitions": {"a/b": TEXT}, "properties": properties})[
        "properties"
    ] == {
        "definitions": TEXT | {"description": "Ours."},
        "self": {"type": "object"},
        "lost": {"default": {"$ref": "kept"}},
    }


def test_references_that_multiply_stay_small():
    levels = {str(n): {"properties": {name: {"$ref": f"#/$defs/{n + 1}"} for name in "abc"}} for n in range(100)}
    assert len(json.dumps(without_references({"$defs": levels, "$ref": "#/$defs/0"}))) < 50_000
