"""The JSON Schema of params.yaml: the settings models, with the shorthands that their validators accept."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core.core_schema import TaggedUnionSchema

from nudgeflow.config.methods import PRESETS
from nudgeflow.config.settings import Settings


class _WithShorthands(GenerateJsonSchema):
    def tagged_union_schema(self, schema: TaggedUnionSchema) -> JsonSchemaValue:
        """A part may be just its kind, or leave the kind to the preset."""
        blocks = [self.generate_inner(choice) for choice in schema["choices"].values()]
        kinds = list(schema["choices"])
        return {"anyOf": [{"enum": [*kinds, None] if "none" in kinds else kinds}, *blocks]}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def params_schema() -> dict[str, Any]:
    schema = Settings.model_json_schema(schema_generator=_WithShorthands)
    off, rl = {"enum": ["off", False]}, schema["properties"]["rl"]
    schema["properties"]["sft"]["anyOf"].append(off)
    rl["anyOf"] = [{"$ref": rl.pop("$ref")}, off]
    phase = schema["$defs"]["Phase"]
    phase["required"] = ["method", "steps"]
    phase["properties"]["method"]["enum"] = list(PRESETS)
    return {"$schema": _WithShorthands.schema_dialect, **schema, "title": "nudgeflow's params.yaml"}
