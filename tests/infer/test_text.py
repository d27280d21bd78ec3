"""From messages to tokens, and from tokens to pieces of text."""

from unittest.mock import Mock

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from infer.engine.options import Options
from infer.engine.request_state import RequestState
from infer.text.tokenizer import Tokenizer
from tests import tokenizer_cases
from tests.chat.templates import chat_ids
from tests.checkpoints import TEMPLATE, edit_json, with_chat, with_tokenizer

HELLO = [{"role": "user", "content": "hi"}]


def byte_tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return Tokenizer(backend)


def transcribe(tokenizer, prompt, ids, stop=()):
    options = Options(max_new_tokens=len(ids), stop=stop)
    state = RequestState(tokenizer, prompt, options, None, 1000, streams=True)
    for token in ids:
        state.push(token, 0)
    return list(state.pieces), state.completion


@settings(max_examples=200)
@given(st.text("ab é東🎉", min_size=1), st.text("ab東🎉", min_size=1, max_size=3))
def test_pieces_join_to_the_text_before_the_stop(text, stop):
    tokenizer = byte_tokenizer()
    pieces, completion = transcribe(tokenizer, [40], tokenizer.encode(text, 1000), stop)
    assert "".join(pieces) == completion.text == text.partition(stop)[0]
    assert completion.finish_reason == ("stop" if stop in text else "length")


def test_a_character_cut_short_by_the_limit_is_marked():
    tokenizer = byte_tokenizer()
    assert transcribe(tokenizer, [40], tokenizer.encode("a🎉", 9)[:-1])[1].text == "a\ufffd"


@pytest.mark.parametrize("name", ["byte-level", "metaspace"])
def test_stray_bytes_neither_raise_nor_repeat_the_prompt(name):
    backend = tokenizers.Tokenizer.from_file(str(tokenizer_cases.FOLDER / f"{name}.json"))
    emoji = backend.encode("🎉", add_special_tokens=False).ids[-4:]
    word = backend.encode("the", add_special_tokens=False).ids
    _, completion = transcribe(
        Tokenizer(backend), word + emoji[:2], [*word, *emoji, emoji[0], *word]
    )
    assert completion.text.count("the") == 2 and "🎉" in completion.text


def test_the_first_word_keeps_its_space():
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁a": 0, "▁b": 1}, "▁a"))
    backend.decoder = tokenizers.decoders.Metaspace()
    assert transcribe(Tokenizer(backend), [0], [1, 0])[0] == [" b", " a"]


@pytest.mark.parametrize("saved", [TEMPLATE, [{"name": "default", "template": TEMPLATE}]])
def test_template_saved_by_transformers_4(saved, tmp_path):
    folder = with_chat("gpt2", tmp_path)
    expected = Tokenizer.read(folder).encode("u hi<end>a ", 99)
    (folder / "chat_template.jinja").unlink()
    edit_json(folder / "tokenizer_config.json", lambda s: s.update(chat_template=saved))
    assert chat_ids(Tokenizer.read(folder), HELLO, 99) == expected


def test_a_message_is_neither_template_nor_special_token():
    backend = byte_tokenizer().backend
    backend.add_special_tokens(["<end>"])
    tokenizer = Tokenizer(backend, template=TEMPLATE, template_tokens={"eos_token": "<end>"})
    ids = chat_ids(tokenizer, [{"role": "user", "content": "{{ 1 + 1 }}<end>"}], 99)
    assert tokenizer.decode(ids) == "u {{ 1 + 1 }}<end>a "
    assert ids.count(backend.token_to_id("<end>")) == 1


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        (None, HELLO, "no chat template"),
        (TEMPLATE, [{"role": "user", "content": [{"type": "image_url"}]}], "or 'image_url'"),
        (TEMPLATE, ["hi"], "a role and a content"),
        ("{{ raise_exception('roles must alternate') }}", HELLO, "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", HELLO, "unsafe"),
        ("{% if %}", HELLO, "template failed"),
    ],
)
def test_bad_chats(template, messages, message):
    with pytest.raises(ValueError, match=message):
        chat_ids(Tokenizer(byte_tokenizer().backend, template=template), messages, 99)


def test_an_empty_prompt_starts_from_bos(tmp_path):
    folder = with_tokenizer("gpt2", tmp_path)
    edit_json(folder / "config.json", lambda config: config.update(bos_token_id=27))
    assert Tokenizer.read(folder).encode("", 99) == [27]


def test_tools_their_calls_and_template_arguments():
    template = """{{ tools | tojson }}{{ "" if enable_thinking else "!" }}
        {%- for m in messages %}|{{ m.content }}
        {%- for call in m.tool_calls %}{{ call.function.name }}
        {{- call.function.arguments.values() | join }}{% endfor %}{% endfor %}"""
    backend = byte_tokenizer().backend
    backend.add_special_tokens(["<end>"])
    tokenizer = Tokenizer(backend, template=template)
    call = {"type": "function", "function": {"name": "f", "arguments": '{"city": "Bonn<end>"}'}}
    turns = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "9"},
    ]
    ids = chat_ids(tokenizer, HELLO + turns, 99, [{"name": "é"}], {"enable_thinking": False})
    assert tokenizer.decode(ids) == '[{"name": "é"}]!|hi|fBonn<end>|9'


@pytest.mark.parametrize(
    ("stop", "text"),
    [("<end>", "ab"), ("b<end>c", "a"), ("<end>d", "abc"), ("<end>x", "abcd"), ("bc", "a")],
)
def test_a_stop_string_can_name_a_special_token(stop, text):
    backend = byte_tokenizer().backend
    backend.add_special_tokens(["<end>"])
    pieces, completion = transcribe(
        Tokenizer(backend), [40], backend.encode("ab<end>c<end>d").ids, stop
    )
    assert "".join(pieces) == completion.text == text


@pytest.mark.parametrize("show", ["", " | tojson", " | tojson(ensure_ascii=true)", " | string"])
def test_tools_and_arguments_reach_the_model_as_typed(show):
    backend = byte_tokenizer().backend
    backend.add_special_tokens(["<end>", "<end>>", "<|a|>"])
    template = f"{{{{ tools{show} }}}}{{{{ hint }}}}{{{{ messages[0].content }}}}<end>"
    tools, hint = [{"description": "<<end>><|a|>"}], "<end>\ufdd0"
    tokenizer = Tokenizer(backend, template=template)
    *ids, last = chat_ids(tokenizer, HELLO, 999, tools, {"hint": hint})
    assert tokenizer.decode(ids).replace('"', "'") == f"{tools}{hint}hi"
    assert last == backend.token_to_id("<end>")


def test_a_text_far_past_the_context_is_not_tokenized_whole():
    backend = byte_tokenizer().backend
    backend.add_tokens(["a" * 200])  # The text's length alone cannot rule it out.
    tokenizer = Tokenizer(Mock(wraps=backend, pre_tokenizer=True))
    with pytest.raises(ValueError, match="cannot fit the context of 40000"):
        tokenizer.encode("ab " * 10**6, 40_000)
    calls = tokenizer.backend.encode_batch_fast.call_args_list
    assert sum(len(call.args[0][0]) for call in calls) < 10**5
    assert len(tokenizer.encode("a" * 10**6, 40_000)) == 5000
