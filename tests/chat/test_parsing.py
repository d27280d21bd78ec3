"""Single answers, and single chats."""

import dataclasses
import functools

import pytest

from infer.chat.encoder import ChatEncoder
from infer.chat.formats.base import Expected
from infer.chat.scanner import Parser
from infer.chat.tools import Function, Toolbox
from tests.chat.templates import TEMPLATES, encoder_of

F = '<tool_call>\n{"name": "f", "arguments": {"a": "</tool_call>", "b": 1e999}}\n</tool_call>'
F_CALL = "f", '{"a": "</tool_call>", "b": 1e999}'
G = '{"name": "g", "parameters": {"x": [1]}}'
G_CALL = "g", '{"x": [1]}'
ANALYSIS = "<|channel|>analysis<|message|>a<|end|><|start|>assistant"
XML = "<tool_call>\n<function=f>\n{}</function>\n</tool_call>"
GEMMA = "<|tool_call>call:f{{{}}}<tool_call|>"
GLM = "<arg_key>{}</arg_key><arg_value>{}</arg_value>"
DEEPSEEK = "<|tool▁call▁begin|>{0}<|tool▁call▁end|>\n" * 2
DEEPSEEK = f"<|tool▁calls▁begin|>{DEEPSEEK}<|tool▁calls▁end|>"
TYPED = {"properties": {"s": {"type": "string"}, "n": {"type": "integer"}}}
HI = {"role": "user", "content": "hi"}


def parser_for(thinking, style):
    """With no style it has no tools."""
    tools = Toolbox((Function("f", TYPED), Function("g", {})) if style else ())
    read = encoder_of(style or "hermes").format.read
    return Parser(functools.partial(read, expected=Expected(thinking, tools=tools)))


def parsed(pieces, thinking, style):
    parser = parser_for(thinking, style)
    parts = [part for piece in pieces for part in parser.feed(piece, False)] + parser.feed("", True)
    texts = ("".join(p.text for p in parts if p.kind == k) for k in ("thinking", "content"))
    return *texts, [(part.name, part.text) for part in parts if part.kind == "call"]


@pytest.mark.parametrize(
    ("text", "thinking", "style", "expected"),
    [
        (" a <b> \n", "optional", "hermes", ("", " a <b> \n", [])),
        ("\n<think>\na \n b\n</think>\n\nc ", "optional", None, ("a \n b", "c ", [])),
        ("\na</think>b</think>", "open", None, ("a", "b</think>", [])),
        ("<think>cut </thi", "optional", None, ("cut </thi", "", [])),
        ("a <think>b</think>", "optional", None, ("", "a <think>b</think>", [])),
        ("<think>a</think>", "none", None, ("", "<think>a</think>", [])),
        (f"<think>{F}</think>\nok\n{F}\n{F}\n", "optional", "hermes", (F, "ok", [F_CALL] * 2)),
        *(
            (f"{ANALYSIS}<|channel|>final{kind}<|message|>[1]", "none", "harmony", ("a", "[1]", []))
            for kind in ("", " json", " <|constrain|>json")
        ),
        (
            f"{ANALYSIS}<|channel|>commentary to=functions.g <|constrain|>json<|message|>"
            + G_CALL[1],
            "none",
            "harmony",
            ("a", "", [G_CALL]),
        ),
        (f"{ANALYSIS}<|channel|>fin", "none", "harmony", ("a", "", [])),
        (
            XML.format(
                "".join(
                    f"<parameter={k}>\n{x}\n</parameter>\n" for k, x in ("s1", "n1", ("b", True))
                )
            ),
            "none",
            "xml",
            ("", "", [("f", '{"s": "1", "n": 1, "b": true}')]),
        ),
        (
            XML.format("<parameter=s>\n a\n\n</parameter>"),
            "none",
            "xml",
            ("", "", [("f", '{"s": " a\\n"}')]),
        ),
        (f"[TOOL_CALLS] [{G}, {G}]\n\nSo.", "none", "mistral list", ("", "So.", [G_CALL] * 2)),
        (
            f"[THINK]a[/THINK]b{f'[TOOL_CALLS]g[ARGS]{G_CALL[1]}' * 2}",
            "optional",
            "mistral args",
            ("a", "b", [G_CALL] * 2),
        ),
        (
            f"<|channel>thought\na\n<channel|>b{GEMMA.format('s:Q{x:1,y:}Q,n:[1.50,{a b:null}]')}",
            "optional",
            "gemma4",
            ("a", "b", [("f", '{"s":"{x:1,y:}","n":[1.50,{"a b":null}]}')]),
        ),
        (GEMMA.format("s:"), "none", "gemma4", ("", GEMMA.format("s:"), [])),
        (
            f"a</think><tool_call>f{GLM.format('s', 1)}\n{GLM.format('n', 1)}</tool_call>"
            "<tool_call>g</tool_call>",
            "open",
            "glm",
            ("a", "", [("f", '{"s": "1", "n": 1}'), ("g", "{}")]),
        ),
        (f"<tool_call>f{GLM[:12]}", "none", "glm", ("", f"<tool_call>f{GLM[:12]}", [])),
        (DEEPSEEK.format(f"g<|tool▁sep|>{G_CALL[1]}"), "none", "deepseek", ("", "", [G_CALL] * 2)),
        (
            DEEPSEEK.format(f"function<|tool▁sep|>g\n```json\n{G_CALL[1]}\n```"),
            "none",
            "deepseek fenced",
            ("", "", [G_CALL] * 2),
        ),
        (F, "none", None, ("", F, [])),
        (F[:-12], "none", "hermes", ("", "", [F_CALL])),
        (f"a {F[:40]}", "none", "hermes", ("", f"a {F[:40]}", [])),
        (
            f"<tool_call>x</tool_call>{F}",
            "none",
            "hermes",
            ("", "<tool_call>x</tool_call>", [F_CALL]),
        ),
        ('<tool_call>{"name": "f"}</tool_call>', "none", "hermes", ("", "", [("f", "{}")])),
        (f"\n{G}; {G}", "none", "llama3", ("", "", [G_CALL] * 2)),
        ('{"type": "function", ' + G[1:], "none", "llama3", ("", "", [G_CALL])),
        ('{"name": "Ada"}', "none", "llama3", ("", '{"name": "Ada"}', [])),
        (f"See {G}", "none", "llama3", ("", f"See {G}", [])),
    ],
)
def test_whole_and_by_characters(text, thinking, style, expected):
    text = text.replace("|", "\uff5c") if "▁" in text else text.replace("Q", '<|"|>')
    assert parsed([text], thinking, style) == parsed(text, thinking, style) == expected


def test_text_is_not_held_back():
    for style in TEMPLATES:
        assert parser_for("optional", style).feed("Hello", False)[0].text == "Hello"


def with_template(template):
    return ChatEncoder(dataclasses.replace(encoder_of("hermes").tokenizer, template=template))


def test_text_parts_get_a_line_each():
    parts = [{"type": "text", "text": text} for text in ("Add 12", "34 is my age")]
    assert "12\n34" in encoder_of("hermes").render([{"role": "user", "content": parts}])


def test_what_no_repair_can_show_is_refused_by_name():
    users = with_template("{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}")
    with pytest.raises(ValueError, match="leaves out message 2, of the role 'narrator'"):
        users.render([HI, {"role": "narrator", "content": "a"}])
    first = with_template("{{ tools[0].function.name if tools }}{{ messages[0].content }}")
    with pytest.raises(ValueError, match="leaves out the tool 'second'"):
        first.render([HI], [{"function": {"name": name}} for name in ("first", "second")])


@pytest.mark.parametrize(
    ("style", "content", "ending", "thinking"),
    [
        ("hermes", "It is ", "assistant\nIt is ", "none"),
        ("harmony", "It is", "final<|message|>It is", "none"),
        ("xml", "<think>\nSo", "assistant\n<think>\nSo", "open"),
        ("generic with thinking", "It", "assistant\nIt", "none"),
    ],
)
def test_a_last_answer_is_continued(style, content, ending, thinking):
    encoder = encoder_of(style)
    messages = [HI, {"role": "assistant", "content": content}]
    prompt = encoder.prompt(messages, 999, continue_final_message=True)
    assert encoder.tokenizer.backend.decode(prompt.ids, False).endswith(ending)
    assert prompt.expected.thinking == thinking
    assert prompt.message(" low")["content"] == " low" * (thinking == "none")
    with pytest.raises(ValueError, match="only a last message with an assistant's text"):
        encoder.render([HI], continue_final_message=True)
