"""Writes grammars in llguidance's Lark syntax."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from infer.text.schema import make_enforceable
from infer.text.tokenizer import Tokenizer

LARGEST_SCHEMA = 2**16  # Characters of JSON, of a pattern, or of a list of choices.
ANY_TEXT = "/(?s:.*)/"


def literal(text: str) -> str:
    """Returns the expression for exactly this text, which for an empty one is nothing."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f") if text else ""


def regex_rule(pattern: str) -> str:
    """Returns the expression for the texts that match a regular expression as a whole."""
    _check_size("regex", len(pattern))
    pattern = re.sub(r"^\^|(?<!\\)((?:\\\\)*)\$$", r"\1", pattern)
    escapes = {"/": r"\/", "\n": r"\n", "\r": r"\r", "\\\n": r"\n"}
    return f"/{re.sub(r'(?s)\\.|.', lambda found: escapes.get(found[0], found[0]), pattern)}/"


def searched(pattern: str) -> str:
    """Returns the expression for the texts in which a schema's `pattern` finds a match."""
    start = "" if pattern.startswith("^") else ANY_TEXT
    end = "" if re.search(r"(?<!\\)\$$", pattern) else ANY_TEXT
    return f"({start} {regex_rule(pattern)} {end})"


def choices_rule(choices: Sequence[str]) -> str:
    _check_size("list of choices", sum(map(len, choices)))
    return " | ".join(map(literal, choices))


def json_rule(schema: Mapping[str, Any] | str, strict: bool = True) -> str:
    """Returns the rule for JSON that fits a schema. Unless `strict`, it skips what it cannot do."""
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False)
        values = json.loads(text)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"the schema is not JSON: {error}") from None
    if not isinstance(values, dict):
        raise ValueError("the schema must be a JSON object")
    _check_size("schema", len(text))
    make_enforceable(values)
    # With unlimited white space, a model that dislikes its choices can write nothing else.
    settings = {"whitespace_pattern": " ", "lenient": not strict}
    return "%json " + json.dumps(values | {"x-guidance": settings})


def _check_size(name: str, size: int) -> None:
    if size > LARGEST_SCHEMA:
        raise ValueError(f"the {name} has {size} characters; the limit is {LARGEST_SCHEMA}")


class Rules:
    """A grammar in the making. Each method adds a definition, and returns its name.

    The lexer takes the longest match and never goes back. So a `terminal` that holds alternatives
    is safe where a `rule` would not be, and a `lazy` one ends at its first match.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._backend = tokenizer.backend
        self._names: dict[tuple[str, str], str] = {}  # By the definition's kind and body.

    def rule(self, body: str) -> str:
        return self._named("rule", body)

    def terminal(self, body: str) -> str:
        return self._named("TERMINAL", body)

    def lazy(self, body: str) -> str:
        return self._named("lazy", self.terminal(body))

    def json(self, schema: Mapping[str, Any], strict: bool) -> str:
        return self.rule(json_rule(schema, strict))

    def token(self, name: str) -> str:
        """Returns the expression for one token, or nothing if the vocabulary lacks it."""
        token = self._backend.token_to_id(name)
        return "" if token is None else f"<[{token}]>"

    def grammar(self, start: str) -> str:
        lines = (
            f"{name}{'[lazy]' * (kind == 'lazy')}: {body}"
            for (kind, body), name in self._names.items()
        )
        return "\n".join([f"start: {start}", *lines])

    def _named(self, kind: str, body: str) -> str:
        return self._names.setdefault((kind, body), f"{kind}_{len(self._names)}")
