"""JSON schemas for sampling: one that the training answers fit, or a given one with its keys in their order."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import chain, pairwise
from typing import Any

Schema = dict[str, Any]
Keys = tuple[str, ...]

LEAST_VALUES = 20  # fewer say too little of what else a place may hold
LEAST_USES = 3  # where a key is rarer, there are probably others that no row has shown
MOST_KEYS = 100  # an object with more is a map
TYPES = {str: "string", bool: "boolean", int: "number", float: "number", type(None): "null"}
SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
SUBSCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")


def infer_schema(values: Sequence[Any], nullable: bool = False) -> Schema:
    """It limits types and keys, and never a value or a length. If any field of an object is null, each may be."""
    if sum(value is not None for value in values) < LEAST_VALUES:
        return {}
    scalars = {TYPES[type(value)] for value in values if type(value) in TYPES} | ({"null"} if nullable else set())
    options: list[Schema] = [{"type": name} for name in sorted(scalars)]
    if lists := [value for value in values if isinstance(value, list)]:
        options.append({"type": "array", "items": infer_schema(list(chain.from_iterable(lists)))})
    if objects := [value for value in values if isinstance(value, dict)]:
        options.append({"type": "object", **_fields(objects)})
    return options[0] if len(options) == 1 else {"anyOf": options}


def _fields(objects: Sequence[dict[str, Any]]) -> Schema:
    by_key = defaultdict(list)
    for key, value in chain.from_iterable(each.items() for each in objects):
        by_key[key].append(value)
    values = list(chain.from_iterable(by_key.values()))
    if len(objects) < LEAST_VALUES or not by_key:
        return {}
    if len(by_key) > MOST_KEYS or min(map(len, by_key.values())) < LEAST_USES:
        return {"additionalProperties": infer_schema(values)}
    nullable = None in values
    fields = {key: infer_schema(own, nullable) for key, own in by_key.items()}
    if len(set(map(tuple, objects))) == 1:
        return {"properties": fields, "required": list(fields), "additionalProperties": False}
    # llguidance writes `properties` in their order, and these in any.
    patterns = {f"^{re.escape(key)}$": schema for key, schema in fields.items()}
    return {"patternProperties": patterns, "additionalProperties": False}


def in_taught_order(schema: Schema, values: Iterable[Any]) -> Schema:
    """An equal schema, under which llguidance lets each object have its keys in the orders that the values have."""
    taught = Counter(chain.from_iterable(map(_key_sequences, values)))
    return dict(_reordered(schema, [keys for keys, _ in taught.most_common()]))


def _key_sequences(value: Any) -> Iterator[Keys]:
    if isinstance(value, dict):
        yield tuple(value)
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _key_sequences(inner)


def _reordered(schema: Any, taught: Sequence[Keys]) -> Any:
    if isinstance(schema, list):
        return [_reordered(each, taught) for each in schema]
    if not isinstance(schema, dict):
        return schema
    schema = schema | {name: _reordered(schema[name], taught) for name in SUBSCHEMAS if name in schema}
    for name in schema.keys() & SCHEMA_MAPS:
        schema[name] = {key: _reordered(inner, taught) for key, inner in schema[name].items()}
    if not (fields := schema.get("properties")):
        return schema
    orders = _merged_orders([tuple(key for key in keys if key in fields) for keys in taught], tuple(fields))
    options = [{"properties": {key: fields[key] for key in order}} for order in orders]
    if len(options) == 1:
        return schema | options[0]
    definitions = {name: schema.pop(name) for name in ("$schema", "$id", "$defs", "definitions") if name in schema}
    return definitions | {"anyOf": [schema | option for option in options]}


def _merged_orders(sequences: Sequence[Keys], keys: Keys) -> list[Keys]:
    """A few orders of all the keys, such that each sequence follows one of them."""
    groups: list[list[Keys]] = [[]]
    for sequence in dict.fromkeys(sequences):
        if (fitting := next((group for group in groups if _order([*group, sequence], keys)), None)) is None:
            groups.append([sequence])
        else:
            fitting.append(sequence)
    return [_order(group, keys) for group in groups]


def _order(sequences: Sequence[Keys], keys: Keys) -> Keys:
    """Empty if the sequences disagree."""
    sorter = TopologicalSorter({key: list[str]() for key in keys})
    for earlier, later in chain.from_iterable(map(pairwise, sequences)):
        sorter.add(later, earlier)
    try:
        return tuple(sorter.static_order())
    except CycleError:
        return ()
