"""The JSON Schema of a system file, with which editors complete and check one."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from jaxopt_ima.spec.consistency import GROUPS
from jaxopt_ima.spec.system import FIELDS, System


class _Generator(GenerateJsonSchema):
    def decimal_schema(self, schema: core_schema.DecimalSchema) -> JsonSchemaValue:
        limits = {"gt": "exclusiveMinimum", "ge": "minimum", "le": "maximum"}
        given: dict[str, Any] = dict(schema)
        kind = {"type": ["number", "string"], "pattern": r"^[\d.]"}  # text such as 250ms or 0x1000
        return kind | {word: int(given[key]) for key, word in limits.items() if key in given}

    def encode_default(self, dft: Any) -> Any:
        return float(dft) if hasattr(dft, "as_tuple") else super().encode_default(dft)

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def json_schema() -> dict[str, Any]:
    """The schema of a JSON, YAML or TOML system, in which a path may stand for each table."""
    schema = System.model_json_schema(schema_generator=_Generator)
    fields = schema["properties"]
    path = {"type": "string", "description": "The path of a CSV or xlsx table; book.xlsx#Sheet picks a sheet"}
    for table in (*FIELDS, *GROUPS):
        fields[table] = {"anyOf": [fields[table], path]}
    about = "Your tables' own headings by field, such as {wcet: Execution}"
    fields["columns"] = {"type": "object", "additionalProperties": {"type": "string"}, "description": about}
    fields["columns"]["properties"] = {
        "ignore": {"type": ["string", "array"], "description": "Headings to dismiss"}
    }
    fields["$schema"] = {"type": "string"}
    needs = [{"required": ["tasks"]}, {"required": ["nodes"]}]
    return {"$schema": _Generator.schema_dialect, **schema, "anyOf": needs}
