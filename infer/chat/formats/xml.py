"""The format of Qwen3-Coder and Qwen3.5, in which each argument stands between tags of its own.

A string is written bare and any other value as JSON, so only the schema tells "1" from 1.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from infer.chat.formats.hermes import Hermes
from infer.chat.tools import Call, Function, Toolbox, json_at
from infer.text import schema as schemas
from infer.text.rules import ANY_TEXT, Rules, literal, searched

_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>")
_PARAMETER = re.compile(
    r"\s*<parameter=([^>\n]+)>(?:\n(?:</parameter>|(.*?)\n</parameter>)|(?!\n)(.*?)</parameter>)",
    re.DOTALL,
)
_END = "\n</parameter>"
_PYTHON = {"True": "true", "False": "false", "None": "null"}  # Templates print these.
_NOTES = {"title", "description", "default", "examples", "deprecated", "$schema", "$comment"}
_OF_STRINGS = {"type", "enum", "const", "minLength", "maxLength", "pattern"}
_OF_OBJECTS = {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}


class Xml(Hermes):
    @staticmethod
    def recognizes(template: str) -> bool:
        return all(sign in template for sign in (Hermes.opening, "<function=", "<parameter="))

    def read_calls(self, text: str, tools: Toolbox) -> tuple[list[Call], str] | None:
        if not (found := _FUNCTION.match(text)):
            return None
        name = found[1]
        function = tools.named(name) or Function(name, {})
        members = []
        while parameter := _PARAMETER.match(text, found.end()):
            found = parameter
            key = found[1]
            value = _as_json(found[2] or found[3] or "", _alternatives(function, key))
            members.append(f"{json.dumps(key, ensure_ascii=False)}: {value}")
        before, end, rest = text[found.end() :].partition("</function>")
        is_whole = end and not before.strip()
        return ([Call(name, f"{{{', '.join(members)}}}")], rest) if is_whole else None

    def written(self, name: str, arguments: Any) -> str:
        def bare(value: Any) -> str:
            return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

        lines = (f"<parameter={key}>\n{bare(x)}{_END}\n" for key, x in dict(arguments).items())
        return f"\n<function={name}>\n{''.join(lines)}</function>\n"

    def call_rule(self, function: Function, rules: Rules) -> str:
        schema = _arguments(function)
        if function.strict and (others := schema.keys() - _OF_OBJECTS - _NOTES):
            raise ValueError(
                f"this model's calls cannot be held to {min(others)} at a schema's top"
            )
        required = schema.get("required", [])
        parts = [literal(f"\n<function={function.name}>\n")]
        for key in dict.fromkeys([*schema.get("properties", {}), *required]):
            if not re.fullmatch(r"[^>\n]+", key):
                raise ValueError(f"this model's calls cannot have a parameter called {key!r}")
            parameter = f"{literal(f'<parameter={key}>\n')} {_value_rule(function, key, rules)}"
            parts.append(parameter if key in required else f"({parameter})?")
        return " ".join([*parts, literal("</function>\n")])


def _arguments(function: Function) -> Mapping[str, Any]:
    return schemas.resolved(function.schema, function.schema)


def _schema_of(function: Function, key: str) -> Any:
    properties = _arguments(function).get("properties")
    return properties.get(key, {}) if isinstance(properties, Mapping) else {}


def _alternatives(function: Function, key: str) -> list[Mapping[str, Any]]:
    """Returns the schemas of which an argument must fit one."""
    schema = schemas.resolved(function.schema, _schema_of(function, key))
    if isinstance(choices := schema.get("anyOf"), list) and schema.keys() - _NOTES == {"anyOf"}:
        return [schemas.resolved(function.schema, each) for each in choices]
    return [schema]


def _is_bare(alternatives: list[Mapping[str, Any]]) -> bool:
    """Returns whether a value is a string or null, with only limits that a pattern can check."""
    kinds = set().union(*map(schemas.types, alternatives))
    is_simple = all(each.keys() <= _OF_STRINGS | _NOTES for each in alternatives)
    return is_simple and kinds - {"null"} == {"string"}


def _as_json(text: str, alternatives: list[Mapping[str, Any]]) -> str:
    kinds = set().union(*map(schemas.types, alternatives))
    found = json_at(_PYTHON.get(text.strip(), text))
    if found and not found[2].strip():
        kind = schemas.type_of(found[0])
        is_string = "string" in kinds and (kind not in kinds or _is_bare(alternatives))
        if not is_string or (kind == "null" and kind in kinds):
            return found[1]
    return json.dumps(text, ensure_ascii=False)


def _value_rule(function: Function, key: str, rules: Rules) -> str:
    end = literal(f"{_END}\n")
    if not _is_bare(alternatives := _alternatives(function, key)):
        own = schemas.apart(function.schema, _schema_of(function, key))
        return f"{rules.json(own, function.strict)} {end}"
    choices = []
    for schema in alternatives:
        choices += ['"null"'] * ("null" in schemas.types(schema))
        if "string" in schemas.types(schema):
            lengths = f"{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}"
            limits = [f"/(?s:.){{{lengths}}}/"]
            limits += [searched(schema["pattern"])] if "pattern" in schema else []
            for values in [schema["const"]] if "const" in schema else None, schema.get("enum"):
                texts = [f"({literal(x) or '//'})" for x in values or () if isinstance(x, str)]
                limits += [f"({' | '.join(texts)})"] if texts else []
            choices.append(f"({' & '.join(limits)})")
    # The end is part of the terminal, since a lexer cannot give back what it has taken for text.
    has_end = f'("</parameter>" | {ANY_TEXT} {literal(_END)}) {ANY_TEXT}'
    return rules.terminal(f"(({' | '.join(choices)}) & ~({has_end})) {end}")
