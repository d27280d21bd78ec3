"""Our tokens are those of transformers, whose own are stored by fixtures/make_tokenizers.py."""

import json

import pytest

from infer.text.files import Reader
from infer.text.tokenizer import Tokenizer
from tests import tokenizer_cases as cases
from tests.chat.templates import chat_ids
from tests.checkpoints import edit_json

EXPECTED = json.loads((cases.FOLDER / "expected.json").read_text())
each_case = pytest.mark.parametrize("name", cases.CASES)


@each_case
def test_prompts_and_chats_also_after_saving(name, tmp_path):
    tokenizer, expected = Tokenizer.read(cases.written(name, tmp_path)), EXPECTED[name]
    (tmp_path / "saved").mkdir()
    tokenizer.write(tmp_path / "saved")
    for each in tokenizer, Tokenizer.read(tmp_path / "saved"):
        assert [each.encode(prompt, 99) for prompt in cases.PROMPTS] == expected["prompts"]
        assert chat_ids(each, cases.CHAT, 99) == expected["chat"]
        assert each.eos_ids == {expected["eos"]}


@pytest.mark.parametrize("name", ["byte-level", "metaspace", "prepend", "prepend, not legacy"])
def test_a_long_file_has_the_tokens_of_its_whole_text(name, tmp_path):
    (tmp_path / "long.txt").write_text(cases.LONG, "utf-8")
    reader = Reader(Tokenizer.read(cases.written(name, tmp_path)))
    assert (
        cases.digest(reader.tokens(tmp_path / "long.txt", 999).tolist()) == EXPECTED[name]["long"]
    )


@pytest.mark.parametrize("name", ["byte-level", "metaspace", "prepend", "prepend, legacy"])
def test_a_special_name_in_a_message_reads_as_any_text(name, tmp_path):
    tokenizer = Tokenizer.read(cases.written(name, tmp_path))
    ours, usual = (
        chat_ids(tokenizer, [{"role": "user", "content": f"old <{tag}>price</{tag}>"}], 99)
        for tag in "sq"
    )
    assert tokenizer.decode(ours) == tokenizer.decode(usual).replace("q>", "s>")
    assert (ours.count(1), ours.count(2)) == (1, 1)


def test_a_template_for_tools(tmp_path):
    (cases.written("byte-level", tmp_path) / "chat_template.jinja").unlink()
    templates = {"default": "a", "tool_use": "{{ tools }}"}
    named = [{"name": k, "template": x + "{{ messages[0].content }}"} for k, x in templates.items()]
    edit_json(tmp_path / "tokenizer_config.json", lambda s: s.update(chat_template=named))
    Tokenizer.read(tmp_path).write(tmp_path)
    tokenizer = Tokenizer.read(tmp_path)
    texts = [tokenizer.decode(chat_ids(tokenizer, cases.CHAT[:1], 99, t)) for t in (None, [{}])]
    assert texts == ["athe price?", "[{}]the price?"]


def test_a_folder_with_no_tokenizer_json(tmp_path):
    with pytest.raises(OSError, match=r"has no tokenizer\.json.*save_pretrained"):
        Tokenizer.read(tmp_path)
