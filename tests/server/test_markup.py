import hypothesis
import pytest
from hypothesis import strategies as st

from infer.server.markup import HARMONY, THINK, Parser

F = '<tool_call>\n{"name": "f", "arguments": {"a": "</tool_call>", "b": 1e999}}\n</tool_call>'
F_CALL = "f", '{"a": "</tool_call>", "b": 1e999}'
G = '{"name": "g", "parameters": {"x": [1]}}'
G_CALL = "g", '{"x": [1]}'
THINKING = {"none": None, "possible": THINK, "begun": THINK._replace(opening=""), "oss": HARMONY}


def parsed(pieces, thinking, style):
    parser = Parser(THINKING[thinking], style, ["f", "g"])
    parts = [part for piece in pieces for part in parser.feed(piece, False)] + parser.feed("", True)
    texts = (
        "".join(p.text for p in parts if p.kind == k) for k in ("reasoning_content", "content")
    )
    return *texts, [(part.name, part.text) for part in parts if part.kind == "call"]


@pytest.mark.parametrize(
    ("text", "thinking", "style", "expected"),
    [
        (" a <b> \n", "possible", "hermes", ("", " a <b> \n", [])),
        ("\n<think>\na \n b\n</think>\n\nc ", "possible", None, ("a \n b", "c ", [])),
        ("\na</think>b</think>", "begun", None, ("a", "b</think>", [])),
        ("<think>cut </thi", "possible", None, ("cut </thi", "", [])),
        ("a <think>b</think>", "possible", None, ("", "a <think>b</think>", [])),
        ("<think>a</think>", "none", None, ("", "<think>a</think>", [])),
        (f"<think>{F}</think>\nok\n{F}\n{F}\n", "possible", "hermes", (F, "ok", [F_CALL] * 2)),
        (f"{HARMONY.opening}a{HARMONY.closing}b", "oss", None, ("a", "b", [])),
        (f"{HARMONY.direct}b", "oss", None, ("", "b", [])),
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
    assert parsed([text], thinking, style) == parsed(text, thinking, style) == expected


WORDS = ["<think>", "</think>", "<tool_call>", "</tool_call>", F, G, " ", "\n", "a", "<", "{", ";"]


@hypothesis.given(
    st.lists(st.sampled_from(WORDS), max_size=8),
    st.sampled_from(["none", "possible", "begun"]),
    st.sampled_from([None, "hermes", "llama3"]),
)
@hypothesis.settings(max_examples=300)
def test_the_cuts_change_nothing(words, thinking, style):
    text = "".join(words)
    assert parsed([text], thinking, style) == parsed(words, thinking, style)
    assert parsed([text], thinking, style) == parsed(text, thinking, style)


def test_text_is_not_held_back():
    for style in "hermes", "llama3":
        assert Parser(THINK, style, ["f"]).feed("Hello", False)[0].text == "Hello"
