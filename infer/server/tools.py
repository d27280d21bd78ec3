"""Which tools a chat may call, and the grammar that holds the answer to that."""

import dataclasses
import json

from infer.engine.grammar import json_rule
from infer.server.bodies import AllowedTools, ChatBody, Function, Tool
from infer.server.errors import bad, blaming
from infer.server.markup import CALL, END_CALL, Style, Thinking
from infer.text.tokenizer import Tokenizer

_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


@dataclasses.dataclass(frozen=True)
class Toolbox:
    style: Style | None = None  # None if no call is allowed.
    functions: tuple[Function, ...] = ()
    is_required: bool = False
    is_single: bool = False

    @classmethod
    def of(cls, body: ChatBody, tokenizer: Tokenizer) -> "Toolbox":
        known = {tool.function.name: tool.function for tool in body.tools}
        choice = body.tool_choice
        if len(known) < len(body.tools):
            raise bad("tools", "two functions have the same name")
        match choice:
            case Tool():
                mode = "required"
                tools = [choice]
            case AllowedTools(allowed_tools=allowed):
                mode = allowed.mode
                tools = allowed.tools
            case _:
                mode = choice
                tools = body.tools
        names = [tool.function.name for tool in tools]
        if unknown := [name for name in names if name not in known]:
            raise bad("tool_choice", f"tools has no function {unknown[0]!r}")
        if mode == "required" and not names:
            raise bad("tool_choice", "a call is required, but there are no tools")
        if mode == "none" or not names:
            return cls()
        is_single = isinstance(choice, Tool) or not body.parallel_tool_calls
        return cls(
            _style(tokenizer), tuple(map(known.__getitem__, names)), mode == "required", is_single
        )


def grammar(body: ChatBody, tools: Toolbox, thinking: Thinking | None, tokenizer: Tokenizer) -> str:
    """Returns the answer's grammar in Lark's syntax, or nothing if the model may write freely."""
    schema = None if tools.is_required else body.answer_schema
    is_held = len(tools.functions) < len(body.tools) or any(f.strict for f in tools.functions)
    if schema is None and not tools.is_required and not (tools.style and is_held):
        return ""
    rules = {"TEXT": "/(?s:.*)/"}
    if tools.style:
        rules |= _call_rules(tools, tokenizer)
    if schema is not None:
        with blaming("response_format"):
            rules["json"] = json_rule(schema)
        rules["answer"] = "json | calls" if tools.style else "json"
    elif tools.is_required:
        rules["answer"] = "calls"
    elif tools.style == "llama3":
        rules["answer"] = r"calls | /[^{](?s:.*)/"
    else:  # Any text, until it opens a call.
        rules["before[lazy]"] = f'TEXT "{CALL}"'
        rules["answer"] = "TEXT | before call" if tools.is_single else "(before call)* TEXT"
        thinking = None

    rules["start"] = "answer"
    if thinking:
        opening, closing, direct = thinking
        rules["thought[lazy]"] = f'TEXT "{closing}"'
        thought = r"thought /\n{0,2}/"
        if direct:
            rules["start"] = f'("{opening}" {thought} | "{direct}") answer'
        elif not opening:
            rules["start"] = f"{thought} answer"
        elif (token := tokenizer.backend.token_to_id(opening)) is not None:
            rules["start"] = f"(<[{token}]> {thought})? answer"
    return "\n".join(f"{name}: {rule}" for name, rule in rules.items())


def _call_rules(tools: Toolbox, tokenizer: Tokenizer) -> dict[str, str]:
    key = "arguments" if tools.style == "hermes" else "parameters"
    rules = {}
    for i, function in enumerate(tools.functions):
        schema = {"type": "object"} | (function.parameters or _NO_ARGUMENTS)
        with blaming("tools"):
            rules[f"arguments_{i}"] = json_rule(schema, lenient=not function.strict)
        opening = f'{{"name": "{function.name}", "{key}": '
        rules[f"function_{i}"] = f'{json.dumps(opening)} arguments_{i} "}}"'
    rules["function"] = " | ".join(f"function_{i}" for i in range(len(tools.functions)))
    if tools.style == "llama3":
        tag = tokenizer.backend.token_to_id("<|python_tag|>")
        return rules | {"calls": "function" if tag is None else f"<[{tag}]>? function"}
    others = "" if tools.is_single else rf' ("\n{CALL}" call)*'
    return rules | {"call": rf'"\n" function "\n{END_CALL}"', "calls": f'"{CALL}" call{others}'}


def _style(tokenizer: Tokenizer) -> Style:
    template = tokenizer.tools_template or tokenizer.template or ""
    if CALL in template and "<function=" not in template and "<arg_key>" not in template:
        return "hermes"
    if any(sign in template for sign in ("<|python_tag|>", "ipython", '"parameters":')):
        return "llama3"
    raise bad("tools", "this model's chat template calls them in neither Hermes' nor Llama 3's way")
