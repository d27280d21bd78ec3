"""What formats share whose arguments are no JSON object, so that the schema must be taken apart.

In a *bare* value, a string is written as it is and any other value as JSON. Only the schema tells
"1" from 1.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from infer.chat.tools import Call, Function, json_at
from infer.text import schema as schemas
from infer.text.rules import ANY_TEXT, Rules, literal, searched

type Schema = Mapping[str, Any]

_PYTHON = {"True": "true", "False": "false", "None": "null"}  # Templates print these.
NOTES = {"title", "description", "default", "examples", "deprecated", "$schema", "$comment"}
OF_STRINGS = {"type", "enum", "const", "minLength", "maxLength", "pattern"}
OF_OBJECTS = {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}


def bare(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def call_of(function: Function, values: Iterable[tuple[str, str]]) -> Call:
    """Returns the call with these bare values."""
    members = (
        f"{json.dumps(key, ensure_ascii=False)}: {_as_json(text, _alternatives(function, key))}"
        for key, text in values
    )
    return Call(function.name, f"{{{', '.join(members)}}}")


def members_rule(function: Function, member: Callable[[str], str]) -> str:
    """Returns the rule for all arguments in the schema's order, given that for one by its name."""
    schema = _arguments(function)
    if function.strict and (others := schema.keys() - OF_OBJECTS - NOTES):
        raise ValueError(f"this model's calls cannot be held to {min(others)} at a schema's top")
    required = schema.get("required", [])
    names = dict.fromkeys([*schema.get("properties", {}), *required])
    return " ".join(member(key) if key in required else f"({member(key)})?" for key in names)


def check_name(key: str, pattern: str) -> None:
    if not re.fullmatch(pattern, key):
        raise ValueError(f"this model's calls cannot have a parameter called {key!r}")


def value_rule(function: Function, key: str, end: str, with_end: str, rules: Rules) -> str:
    """Returns the rule for a bare value and the `end` after it.

    `with_end` is the expression for the texts that the parser would take to end earlier.
    """
    if not _is_string(alternatives := _alternatives(function, key)):
        own = schemas.apart(function.schema, _schema_of(function, key))
        return f"{rules.json(own, function.strict)} {literal(end)}"
    choices = []
    for schema in alternatives:
        choices += ['"null"'] * ("null" in schemas.types(schema))
        choices += [string_rule(schema)] if "string" in schemas.types(schema) else []
    # The end is part of the terminal, since a lexer cannot give back what it has taken for text.
    return rules.terminal(f"(({' | '.join(choices)}) & ~({with_end} {ANY_TEXT})) {literal(end)}")


def string_rule(schema: Schema) -> str:
    """Returns the expression for the strings that fit a schema, with no quotes or escapes."""
    limits = [f"/(?s:.){{{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}}}/"]
    limits += [searched(schema["pattern"])] if "pattern" in schema else []
    for values in [schema["const"]] if "const" in schema else None, schema.get("enum"):
        texts = [f"({literal(x) or '//'})" for x in values or () if isinstance(x, str)]
        limits += [f"({' | '.join(texts)})"] if texts else []
    return f"({' & '.join(limits)})"


def alternatives(root: Schema, part: Any) -> list[Schema]:
    """Returns the schemas of which a value must fit one."""
    schema = schemas.resolved(root, part)
    if isinstance(choices := schema.get("anyOf"), list) and schema.keys() - NOTES == {"anyOf"}:
        return [schemas.resolved(root, each) for each in choices]
    return [schema]


def _arguments(function: Function) -> Schema:
    return schemas.resolved(function.schema, function.schema)


def _schema_of(function: Function, key: str) -> Any:
    properties = _arguments(function).get("properties")
    return properties.get(key, {}) if isinstance(properties, Mapping) else {}


def _alternatives(function: Function, key: str) -> list[Schema]:
    return alternatives(function.schema, _schema_of(function, key))


def _is_string(alternatives: list[Schema]) -> bool:
    """Returns whether a value is a string or null, with only limits that a pattern can check."""
    kinds = set().union(*map(schemas.types, alternatives))
    is_simple = all(each.keys() <= OF_STRINGS | NOTES for each in alternatives)
    return is_simple and kinds - {"null"} == {"string"}


def _as_json(text: str, alternatives: list[Schema]) -> str:
    kinds = set().union(*map(schemas.types, alternatives))
    found = json_at(_PYTHON.get(text.strip(), text))
    if found and not found[2].strip():
        kind = schemas.type_of(found[0])
        is_string = "string" in kinds and (kind not in kinds or _is_string(alternatives))
        if not is_string or (kind == "null" and kind in kinds):
            return found[1]
    return json.dumps(text, ensure_ascii=False)
