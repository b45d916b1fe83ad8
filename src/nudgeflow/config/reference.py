"""Describes params.yaml: as a JSON Schema, and as docs/settings.md (`python -m nudgeflow.config.reference`)."""

import json
from collections.abc import Iterator
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core.core_schema import TaggedUnionSchema

from nudgeflow.config.methods import PRESETS
from nudgeflow.config.settings import Settings

Schema = dict[str, Any]
INTRODUCTION = """# Settings

Every key of params.yaml. `make docs` generates this page from the settings models. `--set KEY=YAML`
[overrides](pipeline.md#settings) any of them for one command. A phase takes each setting of `rl` that it does not set
itself, and its four parts from its [preset](methods/README.md), whose values win over the defaults below.

To have an editor complete and check the file, run `nudgeflow schema > params.schema.json` and begin params.yaml with
`# yaml-language-server: $schema=params.schema.json`. Rules that span several keys are checked by the commands.
"""
TYPES = {"string": "text", "integer": "integer", "number": "number", "boolean": "true, false", "null": "null"}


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


def settings_reference() -> str:
    schema = params_schema()
    blocks = schema["$defs"]
    inherited = blocks["RlSettings"]["properties"]
    blocks["Phase"]["properties"] = {k: v for k, v in blocks["Phase"]["properties"].items() if k not in inherited}
    return "\n".join([INTRODUCTION, *_sections("", schema, blocks, {})])


def _sections(path: str, block: Schema, blocks: Schema, seen: dict[str, str]) -> Iterator[str]:
    fields = {key: field for key, field in block["properties"].items() if "const" not in field}
    if not fields:
        return
    kind = block["properties"].get("kind", {}).get("const")
    title = f"`{path}`" + (f", kind `{kind}`" if kind else "") if path else "Top level"
    rows, inner = [], []
    for key, field in fields.items():
        meaning = " ".join(field.get("description", "").split())
        for suffix, name in _blocks_in(field):
            place = f"{path}.{key}{suffix}".lstrip(".")
            if name not in seen or "kind" in blocks[name]["properties"]:
                inner.append((place, blocks[name]))
                seen[name] = place
            else:
                meaning += f" The keys of `{seen[name]}`."
        default = "required" if key in block.get("required", []) else _default(field)
        rows.append(" | ".join(cell.replace("|", "\\|") for cell in (f"`{key}`", _type(field), default, meaning)))
    table = "".join(f"| {row} |\n" for row in rows)
    about = f"{block['description']}\n\n" if "description" in block and not kind else ""
    yield f"## {title}\n\n{about}| Key | Type | Default | Meaning |\n|---|---|---|---|\n{table}"
    for place, child in inner:
        yield from _sections(place, child, blocks, seen)


def _blocks_in(field: Any, suffix: str = "") -> Iterator[tuple[str, str]]:
    """The settings models that a field may hold, each with what its path adds to the field's."""
    if not isinstance(field, dict):
        return
    if "$ref" in field:
        yield suffix, field["$ref"].rpartition("/")[2]
    for choice in field.get("anyOf", []):
        yield from _blocks_in(choice, suffix)
    yield from _blocks_in(field.get("items"), f"{suffix}.N")
    for values in (field.get("additionalProperties"), *field.get("patternProperties", {}).values()):
        yield from _blocks_in(values, f"{suffix}.NAME")


def _type(field: Schema) -> str:
    if "anyOf" in field:
        return ", ".join(dict.fromkeys(map(_type, field["anyOf"])))
    if "enum" in field or "const" in field:
        return ", ".join(map(_literal, field.get("enum") or [field["const"]]))
    if field.get("type") == "array":
        return f"list of {_type(field['items'])}" if field.get("items") else "list"
    return TYPES.get(field.get("type", ""), "block" if "$ref" in field else "map")


def _default(field: Schema) -> str:
    default = field.get("default", {})
    return "" if isinstance(default, dict) or default == [] else _literal(default)


def _literal(value: Any) -> str:
    return f"`{value if isinstance(value, str) and value else json.dumps(value)}`"


if __name__ == "__main__":
    print(settings_reference(), end="")
