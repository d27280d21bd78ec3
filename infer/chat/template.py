"""Renders a checkpoint's chat template in Jinja's sandbox, as `transformers` would."""

import datetime
import functools
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox


def render(template: str, variables: Mapping[str, Any]) -> str:
    """Returns the conversation, ending where the assistant's next answer begins."""
    defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
    try:
        return _compile(template).render({**defaults, **variables})
    except Exception as error:  # A template is a program, and can fail in any way.
        raise ValueError(f"the chat template failed: {error}") from error


def checked(arguments: Any) -> Mapping[str, Any]:
    if not isinstance(arguments := arguments or {}, Mapping):
        raise ValueError(f"template_arguments must be a dict, not {type(arguments).__name__}")
    if reserved := {"messages", "tools"} & set(arguments):
        raise ValueError(f"template_arguments cannot set {min(reserved)}")
    return arguments


def parsed_flag(name: str, text: str) -> Mapping[str, Any]:
    try:
        return checked(json.loads(text or "null"))
    except ValueError as error:
        raise ValueError(f"{name} must be a JSON object: {error}") from None


def unused(templates: str, names: Iterable[str]) -> set[str]:
    """Returns the names of variables or keys that the templates never mention."""
    return set(names) - set(re.findall(r"\w+", templates))


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` only marks the assistant's turns for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(maxsize=8)
def _compile(template: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _Generation]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.datetime.now().strftime(pattern)
    return environment.from_string(template)
