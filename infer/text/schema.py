"""Looks into JSON schemas, and refuses those under which llguidance would write invalid text."""

import collections
import copy
import decimal
import math
import urllib.parse
from collections.abc import Iterator, Mapping
from typing import Any

# llguidance holds numbers as float64. Below the first limit all integers are exact, and beyond the
# second it cannot make a pattern.
_EXACT = 2**53
_LARGEST_BOUND = 9 * 10**18
_SMALLEST_BOUND = 1e-12
_BOUNDS = {
    "minimum": ("minimum", 1),
    "exclusiveMinimum": ("minimum", 1),
    "maximum": ("maximum", -1),
    "exclusiveMaximum": ("maximum", -1),
}
_BY_NAME = "properties", "patternProperties", "$defs", "definitions"
_NESTED = "items", "prefixItems", "additionalItems", "additionalProperties"
_COMBINED = "allOf", "anyOf", "oneOf"

_TYPES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}

type Schema = dict[str, Any]


def make_enforceable(root: Schema) -> None:
    """Narrows a schema's huge bounds in place, and raises a ValueError if it cannot be honoured."""
    schemas = list(_subschemas(root))
    for schema in schemas:
        for number in _numbers([schema.get("const"), schema.get("enum")]):
            if not _is_exact(number):
                raise ValueError(f"the schema's number {number} cannot be written exactly")
        for key in _BOUNDS.keys() & schema.keys():
            _narrow(schema, key)
    _check_references(root, schemas)


def type_of(value: Any) -> str:
    return _TYPES[type(value)]


def types(schema: Mapping[str, Any]) -> set[str]:
    """Returns the types that a schema's own keywords allow. An integer counts as a number."""
    named = schema.get("type", list(_TYPES.values()))
    found = {
        "number" if x == "integer" else str(x) for x in (named if type(named) is list else [named])
    }
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return found & set(map(type_of, values)) if isinstance(values, list) else found


def resolved(root: Mapping[str, Any], schema: Any) -> Mapping[str, Any]:
    """Returns a schema with the keywords of what its `$ref` names in the root."""
    if not isinstance(schema, Mapping):
        return {}
    target = _target(root, schema.get("$ref"))
    own = {key: value for key, value in schema.items() if key != "$ref"}
    clashes = isinstance(target, dict) and any(own.get(k, v) != v for k, v in target.items())
    return target | own if isinstance(target, dict) and not clashes else schema


def moved(root: Mapping[str, Any], pointer: str) -> Schema:
    """Returns a copy of a schema whose references are right at that place of another."""
    result = copy.deepcopy(dict(root))
    for schema in _subschemas(result):
        if isinstance(target := schema.get("$ref"), str) and target.partition("/")[0] == "#":
            schema["$ref"] = f"#{pointer}{target[1:]}"
    return result


def apart(root: Mapping[str, Any], part: Any) -> Schema:
    """Returns a part of a schema as one of its own, which holds all that it refers to."""
    if not isinstance(part, dict):
        return {"allOf": [part]}
    if not any("$ref" in each for each in _subschemas(part)):
        return part
    return {"allOf": [moved(part, "/$defs/root")], "$defs": {"root": moved(root, "/$defs/root")}}


def _subschemas(root: Schema) -> Iterator[Schema]:
    """Yields every schema inside the root, each before those inside it."""
    rest: list[Any] = [root]
    while rest:
        if isinstance(value := rest.pop(), list):
            rest += value
        elif isinstance(value, dict):
            yield value
            rest += [value.get(key) for key in (*_NESTED, *_COMBINED)]
            rest += [[*value[key].values()] for key in _BY_NAME if isinstance(value.get(key), dict)]


def _numbers(values: list[Any]) -> Iterator[float]:
    while values:
        if isinstance(value := values.pop(), list | dict):
            values += value.values() if isinstance(value, dict) else value
        elif type(value) in (int, float):
            yield value


def _is_exact(number: float) -> bool:
    """Returns whether a number is exact digits times an exact power of ten, which parses whole."""
    if not abs(number) <= _EXACT:
        return False
    _, digits, exponent = decimal.Decimal(repr(number)).normalize().as_tuple()
    return int("".join(map(str, digits))) <= _EXACT and int(exponent) >= -22


def _narrow(schema: Schema, key: str) -> None:
    """Moves a bound that float64 would round to a number that lies well inside it."""
    if type(bound := schema[key]) not in (int, float) or not bound:
        return
    inclusive, inward = _BOUNDS[key]
    if not abs(bound) >= _SMALLEST_BOUND or bound * inward > _LARGEST_BOUND:
        raise ValueError(f"the schema's {key} of {bound} cannot be enforced")
    if abs(bound) >= _EXACT:
        del schema[key]
        bound = max(-_LARGEST_BOUND, min(bound, _LARGEST_BOUND))
        bound = int(bound) + inward * 2 * int(math.ulp(bound))
        if isinstance(other := schema.get(inclusive), int | float):
            bound = inward * max(inward * bound, inward * other)
        schema[inclusive] = bound


def _check_references(root: Schema, schemas: list[Schema]) -> None:
    """Refuses a `$ref` whose value would have to contain itself.

    A schema can end once enough of the schemas that it needs can. This spreads that from those that
    need none.
    """
    known = {id(schema) for schema in schemas}
    missing: dict[int, int] = {}  # How many of a schema's needs are not met yet.
    needed_by = collections.defaultdict(list)
    for schema in schemas:
        needs = [need for need in _needs(root, schema) if need and {*map(id, need)} <= known]
        missing[id(schema)] = len(needs)
        for need in needs:
            unmet = [schema]  # Its alternatives share this list, so the first to end takes it.
            for alternative in need:
                needed_by[id(alternative)].append(unmet)
    ending = [schema for schema in schemas if not missing[id(schema)]]
    while ending:
        for unmet in filter(None, needed_by[id(ending.pop())]):
            missing[id(schema := unmet.pop())] -= 1
            if not missing[id(schema)]:
                ending.append(schema)
    for schema in schemas:
        if "$ref" in schema and missing[id(schema)]:
            raise ValueError(f"no finite JSON fits the schema's $ref {schema['$ref']!r:.80}")


def _needs(root: Schema, schema: Schema) -> Iterator[list[Any]]:
    """Yields lists of schemas. A value of this schema holds or is a value of one from each list."""

    def listed(key: str) -> list[Any]:
        return schema[key] if isinstance(schema.get(key), list) else []

    yield [_target(root, schema.get("$ref"))]
    yield from ([each] for each in listed("allOf"))
    yield from map(listed, ("anyOf", "oneOf"))
    if schema.get("type") == "object" and isinstance(properties := schema.get("properties"), dict):
        yield from ([properties.get(str(name))] for name in listed("required"))
    if schema.get("type") == "array" and schema.get("minItems"):
        yield listed("prefixItems")[:1] or [schema.get("items")]


def _target(root: Mapping[str, Any], reference: Any) -> Any:
    """Returns what a JSON pointer into the root names, or None for any other reference."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    value: Any = root
    for step in urllib.parse.unquote(reference).split("/")[1:]:
        items = {str(i): x for i, x in enumerate(value)} if isinstance(value, list) else value
        name = step.replace("~1", "/").replace("~0", "~")
        value = items.get(name) if isinstance(items, dict) else None
    return value
