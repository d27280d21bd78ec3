import csv
import json

import jax
import numpy as np
import pyarrow.parquet
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

import models
from infer import Engine, merge
from infer.chat.encoder import ChatEncoder
from infer.data import records
from infer.data.render import Renderer
from infer.text.tokenizer import Tokenizer
from tests.checkpoints import CHECKPOINTS, FIXTURES, QUANTIZED, with_chat, with_tokenizer
from tests.models.test_checkpoints import expected
from tests.models.test_quantized import logits_of
from tests.support import precise_xla
from tests.train.runs import flags, losses, on_cpu, rows, run
from train import nanogpt
from train.language.chats.dataset import Chats
from train.language.chats.packing import pack
from train.language.source import Data, format_of
from train.trainer.run_folder import RunFolder
from train.trainer.settings import Run

TURNS = "{% for m in messages %}<s>{{ m.role }}\nBODY</s>\n{% endfor %}"
ASKS = "{{ '<s>assistant\n' if add_generation_prompt }}"
CHATML = TURNS.replace("BODY", "{{ m.content }}") + ASKS
FORGETS = TURNS.replace("BODY", "{{ m.content if loop.last else m.content.split('|')[-1] }}") + ASKS
CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments }}{% endfor %}"
TOOLS = "{{ tools[0].name }}" + TURNS.replace("BODY", "{{ m.content }}" + CALLS) + ASKS
MOVES_SYSTEM = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
    "{{ messages[0].content if loop.last and messages[0].role == 'system' }}"
    "{{ m.content }}<s>{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
)


def chat(*contents, **others):
    roles = ["user", "assistant"] * len(contents)
    return {
        "messages": [dict(role=r, content=c) for r, c in zip(roles, contents, strict=False)]
    } | others


def tokenizer(template, name="byte-level", stops=True):
    backend = tokenizers.Tokenizer.from_file(str(FIXTURES / "tokenizers" / f"{name}.json"))
    backend.add_special_tokens(["<s>", "</s>"])
    backend.post_processor = None
    return Tokenizer(backend, frozenset([backend.token_to_id("</s>")] * stops), template=template)


def shown(record, template, longest=999):
    """Each sequence, with its trained parts in brackets."""
    own = tokenizer(template)
    sequences, _ = Renderer(own, {}, longest).sequences(records.parse(record, bool(template)))

    def text(ids, trained, _):
        parts = np.split(ids, np.flatnonzero(np.diff(trained)) + 1)
        texts = [own.backend.decode(part, False) for part in parts]
        return "".join(f"[{each}]" if i % 2 else each for i, each in enumerate(texts))

    return [text(*each) for each in sequences]


ONE = ["<s>user\nq</s>\n<s>assistant\n[a</s>]"]


@pytest.mark.parametrize(
    ("record", "template", "result"),
    [
        (chat("q", "a", "unanswered"), CHATML, ONE),
        ({"prompt": "q", "completion": "a", "messages": None}, CHATML, ONE),
        ({"prompt": chat("q")["messages"], "completion": "a"}, CHATML, ONE),
        (
            {"Conversations": [{"from": "Human", "value": "q"}, {"from": "gpt", "value": "a"}]},
            CHATML,
            ONE,
        ),
        (chat("q", "a", system="be"), CHATML, ["<s>system\nbe</s>\n" + ONE[0]]),
        (chat("q", "a", "r", "b"), CHATML, [ONE[0] + "\n<s>user\nr</s>\n<s>assistant\n[b</s>]"]),
        (
            chat("q", "hm|a", "r", "so|b"),
            FORGETS,
            [
                "<s>user\nq</s>\n<s>assistant\n[hm|a</s>]",
                "<s>user\nq</s>\n<s>assistant\na</s>\n<s>user\nr</s>\n<s>assistant\n[so|b</s>]",
            ],
        ),
        (
            chat("q", "a", "r", "b", system="S"),
            MOVES_SYSTEM,
            ["Sq<s>[ a</s>]", "q<s> a</s>Sr<s>[ b</s>]"],
        ),
        ({"prompt": "q", "completion": "a", "label": True}, CHATML, ONE),
        (
            {"prompt": "q", "completion": "a", "system": "be"},
            CHATML,
            ["<s>system\nbe</s>\n" + ONE[0]],
        ),
        ({"instruction": "q", "input": "", "output": "a", "text": "### q"}, CHATML, ONE),
        (
            {"instruction": "r", "input": "s", "output": "b", "history": [["q", "a"]]},
            CHATML,
            [ONE[0] + "\n<s>user\nr\n\ns</s>\n<s>assistant\n[b</s>]"],
        ),
        ({"text": "q a", "label": 0}, CHATML, ["q[ a</s>]"]),
        ({"prompt": "q", "completion": " a"}, None, ["q[ a</s>]"]),
        ({"text": "q a"}, CHATML, ["q[ a</s>]"]),
    ],
)
def test_only_answers_are_trained(record, template, result):
    assert shown(record, template) == result


def test_tool_turns_and_weights():
    call = {"function": {"name": "f", "arguments": '{"x": 1}'}}
    record = chat("q", None, "7", "a", tools=[{"name": "f"}])
    record["messages"][1]["tool_calls"], record["messages"][2]["role"] = [call], "tool"
    whole = "f<s>user\nq</s>\n<s>assistant\n[f{'x': 1}</s>]\n<s>tool\n7</s>\n<s>assistant\n[a</s>]"
    assert shown(record, TOOLS) == [whole]
    turns = ("human", "q"), ("function_call", json.dumps(call["function"])), ("observation", "7")
    turns = [{"from": role, "value": text} for role, text in (*turns, ("gpt", "a"))]
    assert shown({"conversations": turns, "tools": '[{"name": "f"}]'}, TOOLS) == [whole]
    assert '[<tool_call>\n{"name": "f"' in shown(record | {"tools": None}, CHATML)[0]
    record["messages"][1]["weight"] = 0
    assert shown(record, TOOLS) == [whole.replace("[", "", 1).replace("]", "", 1)]


@pytest.mark.parametrize("name", ["byte-level", "metaspace"])
@pytest.mark.parametrize("answer", ["he end", "the </s> end"])
def test_the_prompt_has_the_tokens_of_inference(name, answer):
    """This template's last letter could join the answer's first into one token."""
    template = "<s>{{ messages[0].content }} t{{ messages[1].content + '</s>' if messages[1:] }}"
    own, record = tokenizer(template, name), chat("say <s>", answer)
    [(ids, trained, _)], _ = Renderer(own, {}, 99).sequences(records.parse(record, True))
    assert ids[: trained.index(True)] == ChatEncoder(own).prompt(record["messages"][:1], 99).ids
    assert own.decode(ids).strip() == f"say <s> t{answer}"
    assert [i for i, token in enumerate(ids) if token in own.special_tokens] == [0, len(ids) - 1]


def test_a_base_model_learns_its_templates_end_of_turn():
    renderer = Renderer(tokenizer(CHATML, stops=False), {}, 99)
    [(ids, *_)], _ = renderer.sequences(records.parse(chat("q", "a"), True))
    assert renderer.turn_ends == {ids[-1]} == tokenizer(CHATML).eos_ids


def test_a_prompt_that_the_template_never_continues():
    with pytest.raises(ValueError, match=r"ends the prompt for message 2 with .*think"):
        shown(chat("q", "a"), CHATML + "{{ 'think' if add_generation_prompt }}")


def test_turns_past_the_context_are_not_rendered(monkeypatch):
    rendered = []
    render = ChatEncoder.render
    monkeypatch.setattr(ChatEncoder, render.__name__, lambda *a: rendered.append(a) or render(*a))
    short = shown(chat(*"qa" * 9), CHATML, 99)
    count = len(rendered)
    assert shown(chat(*"qa" * 300), CHATML, 99) == short and len(rendered) == 2 * count


def test_a_long_text_loses_no_label():
    own = tokenizer(None)
    sequences, is_cut = Renderer(own, {}, 5).sequences(records.Plain("", text := "a b c " * 9))
    labels = [token for ids, *_ in sequences for token in ids[1:]]
    assert (labels, is_cut) == (own.encode(text + "</s>", 99)[1:], False)


@given(st.lists(st.integers(1, 20), max_size=60))
def test_packing_holds_each_sequence_once(lengths):
    packed = pack(lengths, 20)
    assert sorted(i for row in packed for i in row) == list(range(len(lengths)))
    sizes = sorted(sum(lengths[i] for i in row) for row in packed)
    assert max(sizes, default=0) <= 20 and (len(sizes) < 2 or sizes[0] + sizes[1] > 20)


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", ["gpt2", "phi3", "gemma3", "llama3", "gpt-oss"])
def test_packed_sequences_are_as_if_alone(name):
    model = models.load(CHECKPOINTS / name, "float32")
    tokens, ids = np.arange(20)[None] * 7 % 40, np.repeat([[5, 2, 5]], [3, 11, 6], axis=1)
    loss = jax.jit(lambda t, ids=None: model.loss(t, t + 1, segment_ids=ids, reduction="none"))
    with precise_xla():
        alone = [loss(part) for part in np.split(tokens, [3, 14], axis=1)]
        np.testing.assert_allclose(loss(tokens, ids), np.hstack(alone), atol=1e-4)


WORDS = "cat", "mouse", "ox", "sheep dog", "hen", "a very long horse"
LESSONS = [chat(f"{first} {word}", f"no {first}") for word in WORDS for first in "abcdefgh"]


def written(tmp_path, lines=LESSONS, name="chats.jsonl"):
    path = tmp_path / name
    path.write_text("".join(f"{x if isinstance(x, str) else json.dumps(x)}\n" for x in lines))
    return path


def options(tmp_path, name="llama3", within=with_chat, **others):
    base = {"model.pretrained": within(name, tmp_path), "data.path": written(tmp_path)}
    return {"config": "chat", "model.context": 48, "batch_size": 4} | base | others


def opened(path, context=48, **others):
    base = path.parent / "llama3"
    data = Data(
        str(path),
        tokenizer=str(base if base.exists() else with_chat("llama3", path.parent)),
        **others,
    )
    return Chats.open(data, RunFolder(str(path.parent)), context)


def test_an_epoch_shows_each_training_conversation_once(tmp_path):
    chats = opened(written(tmp_path), validation=0.25)
    batches = chats.batches(Run(batch_size=5), 48)

    def texts(batches):
        return [
            chats.tokenizer.decode(tokens[ids == i].tolist())
            for batch in batches
            for tokens, ids in zip(batch.tokens, batch.segment_ids, strict=True)
            for i in range(1, ids.max() + 1)
        ]

    steps = batches.steps_per_epoch
    first, second = (texts(map(batches.training, range(i, i + steps))) for i in (0, steps))
    held = texts(map(batches.validation, range(batches.validation_count)))
    assert first != second and sorted(first) == sorted(second)
    assert (len(first), len(held), len({*first, *held})) == (36, 12, 48)


def test_cuts_are_counted(tmp_path):
    lines = [
        chat("a", "b"),
        chat("a", "b" * 50),
        chat("a" * 50, "b"),
        chat("a", "b", "c" * 50, "d"),
    ]
    summary = opened(written(tmp_path, lines)).describe()
    assert "2 cut at the context of 48, and 1 left out" in summary
    with pytest.raises(ValueError, match="all 4 conversations are cut before their first trained"):
        opened(written(tmp_path, lines), 4)


def test_files_as_people_save_them(tmp_path):
    plain = written(tmp_path)
    (tmp_path / "a.JSONL").write_bytes(
        b"\xef\xbb\xbf" + plain.read_bytes().replace(b"\n", b"\r\n\r\n")
    )
    (tmp_path / "b.json").write_text(json.dumps(LESSONS, indent=2))
    for name in "a.JSONL", "b.json":
        np.testing.assert_array_equal(opened(tmp_path / name).marked, opened(plain).marked)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.csv", {}),
        ("a.CSV", {"delimiter": ";"}),
        ("a.tsv", {"delimiter": "\t"}),
        ("a.parquet", {}),
    ],
)
def test_tables(name, options, tmp_path):
    pairs = [[turn["content"] for turn in each["messages"]] for each in LESSONS]
    if name.endswith("parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(LESSONS), tmp_path / name)
    else:
        with (tmp_path / name).open("w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file, **options).writerows(
                [[], ["Instruction", " Output"], *pairs, ["", ""]]
            )
    assert format_of(Data(str(tmp_path / name)), RunFolder(str(tmp_path / "run"))) == "chats"
    np.testing.assert_array_equal(opened(tmp_path / name).marked, opened(written(tmp_path)).marked)


@pytest.mark.parametrize(
    "mark", [{"label": False}, {"Label": "FALSE"}, {"label": 0}, {"weight": 0}, {"kto_tag": False}]
)
def test_rows_that_are_marked_as_bad_are_left_out_and_other_keys_are_named(mark, tmp_path, capsys):
    lines = [
        LESSONS[0] | {"label": "math", "score": 3},
        chat("a", "bad") | mark,
        {"text": "bad", "label": False},
    ]
    lines += [
        {"messages": [*chat("b", "bad", "c")["messages"], {"role": "assistant", "value": "d"}]}
    ]
    lines[-1]["messages"][1] |= {"train": False, "mood": "so"}
    chats = opened(written(tmp_path, lines))
    assert chats.tokenizer.decode((chats.marked[chats.marked % 2 == 1] // 2).tolist()) == "no ad"
    errors = capsys.readouterr().err
    assert "2 conversations are marked" in errors and "template: label, mood, score\n" in errors


@pytest.mark.parametrize(
    ("training", "held_out", "unread"),
    [
        ("train.jsonl", "test.jsonl", "README.md"),
        ("mine.jsonl", "Mine_Valid.json", "test.jsonl"),
        ("train/0.jsonl", "eval/0.jsonl", "dataset_info.json"),
    ],
)
def test_a_folders_test_split_is_held_out(training, held_out, unread, tmp_path, capsys):
    data = tmp_path / "data"
    for name, lines in (training, LESSONS[:9]), (held_out, LESSONS[9:11]), (unread, LESSONS[11:]):
        (data / name).parent.mkdir(parents=True, exist_ok=True)
        written(data, lines if "test" in name or name != unread else ["# About"], name)
    assert format_of(Data(str(data)), RunFolder(str(tmp_path / "run"))) == "chats"
    assert opened(data).describe().startswith("9 training and 2 validation")
    assert f"{held_out}\nNot read: {unread}\n" in capsys.readouterr().err
    (data / "notes.txt").write_text("prose")
    with pytest.raises(ValueError, match=r"looks like chats, and .*notes\.txt like text"):
        format_of(Data(str(data)), RunFolder(str(tmp_path / "run")))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"messages": [', " is not JSON"),
        ({"question": "a", "output": "b"}, ": it must be .* keys are question, output"),
        (chat("a"), ": it has no assistant's answer"),
        (chat("a", 7), ": messages must be a list"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, ": .* not 'narrator'"),
        (chat([{"type": "image_url"}], "b"), ": .* this model reads no pictures"),
        (chat("a", "b", tools=["f"]), ": tools must be a list of dicts"),
        (r'{"text": "\ud800"}', ": .*surrogates"),
    ],
)
def test_a_bad_line_is_named_before_training(line, message, tmp_path):
    settings = options(tmp_path)
    written(tmp_path, [LESSONS[0], "", line])
    with pytest.raises(SystemExit, match=rf"chats\.jsonl, line 3{message}"):
        run(tmp_path / "run", settings)
    assert not list((tmp_path / "run").iterdir())


@pytest.mark.slow
def test_it_learns_to_answer(tmp_path, capsys):
    settings = options(tmp_path, sample_tokens=9, epochs=12)
    arguments = flags(tmp_path / "run", settings)
    nanogpt.main([each for each in arguments if not each.startswith("--steps")])
    assert rows(tmp_path / "run")[-1]["epoch"] == 12
    answer, errors = capsys.readouterr()
    assert "u a cat<end>a ⟦no a<end>⟧" in errors and "a no " in answer


@pytest.mark.slow
@on_cpu
def test_slices_with_unequal_numbers_of_labels_give_the_whole_batchs_gradient(tmp_path):
    settings = options(tmp_path, batch_size=16, steps=3)
    written(tmp_path, [chat("a" * (i % 9), "b" * (1 + i * i % 31)) for i in range(19)])
    for name, slices in ("whole", 1), ("sliced", 4):
        run(tmp_path / name, settings | {"accumulation": slices})
    for whole, sliced in zip(rows(tmp_path / "whole"), rows(tmp_path / "sliced"), strict=True):
        for key in {"loss", "gradient_norm", "validation_loss"} & whole.keys():
            assert sliced[key] == pytest.approx(whole[key], 1e-4)


@pytest.mark.rotated
@pytest.mark.slow
@on_cpu
def test_resuming_with_dropout_in_the_adapter(tmp_path):
    settings = options(tmp_path, steps=5) | {"lora.rank": 4, "optimizer.decay_steps": 5}
    plain, settings = run(tmp_path / "plain", settings), settings | {"lora.dropout": 0.5}
    whole = run(tmp_path / "whole", settings)
    assert whole[0] == pytest.approx(plain[0], 1e-6) and whole[1:] != plain[1:]
    run(tmp_path / "split", settings | {"steps": 2})
    nanogpt.main([f"--out_dir={tmp_path / 'split'}", "--resume", "--steps=5"])
    assert losses(tmp_path / "split") == whole
    written(tmp_path, LESSONS[1:])
    with pytest.raises(SystemExit, match="the run's data was 'conversations"):
        nanogpt.main([f"--out_dir={tmp_path / 'split'}", "--resume", "--steps=6"])


@pytest.mark.slow
def test_chats_are_read_as_text_only_on_request(tmp_path, capsys):
    settings = options(tmp_path, steps=1) | {"config": "finetune", "model.context": 24}
    run(tmp_path / "new", settings)
    assert "validation conversations" in capsys.readouterr().err
    settings |= {"model.pretrained": ""}
    with pytest.raises(SystemExit, match=r"chats need the tokenizer .* --data\.format text"):
        run(tmp_path / "text", settings)
    run(tmp_path / "text", settings | {"data.format": "text"})
    assert len(run(tmp_path / "text", settings | {"resume": True, "steps": 2})) == 2


@pytest.mark.slow
def test_a_model_without_a_template_gets_one(tmp_path):
    def with_eos(name, parent):
        folder = with_tokenizer(name, parent)
        (folder / "tokenizer_config.json").write_text('{"eos_token": "<end>"}')
        return folder

    run(tmp_path / "run", options(tmp_path, "llama3", with_eos, steps=80))
    answer = Engine.load(tmp_path / "run" / "model").chat(chat("a cat")["messages"])
    assert (answer.text[:4], answer.finish_reason) == (" no ", "eos")


@pytest.mark.rotated
@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["gpt2", "gemma2", "phi3", "olmo2", "qwen3-moe", "granitemoe", "gpt-oss"]
)
def test_qlora_on_each_kind_of_layer_merges_into_the_same_model(name, tmp_path):
    settings = options(tmp_path, name, steps=8) | {"model.context": 32, "remat": True}
    adapter = {"lora.rank": 4, "lora.dropout": 0.1, "model.quantize": "int8"}
    history = run(tmp_path / "run", settings | adapter)
    assert history[-1] < history[0]
    trained, merged = tmp_path / "run" / "model", tmp_path / "merged"
    merge.main([f"--model={trained}", f"--out_dir={merged}", "--dtype=float32"])
    assert "quantization_config" not in (merged / "config.json").read_text()
    assert Tokenizer.read(merged).template == Tokenizer.read(trained).template
    tokens = np.arange(12)[None]
    np.testing.assert_allclose(
        *(logits_of(models.load(each, "float32"), tokens) for each in (merged, trained)), atol=1e-4
    )


@pytest.mark.sample(1)
@pytest.mark.parametrize("base", ["base", "gptq-desc-act", "awq"])
def test_merging_into_a_checkpoint(base, tmp_path):
    base, adapter = QUANTIZED / base, QUANTIZED / "format-1-lora"
    merge.main(
        [f"--model={base}", f"--adapter={adapter}", f"--out_dir={tmp_path}", "--dtype=float32"]
    )
    tokens, _ = expected(adapter)
    both = models.load(tmp_path, "float32"), models.load(base, "float32", adapter=adapter)
    np.testing.assert_allclose(*(logits_of(model, tokens) for model in both), atol=1e-4)


def test_merging_needs_an_adapter(tmp_path):
    with pytest.raises(SystemExit, match="give a folder with an adapter"):
        merge.main([f"--model={QUANTIZED / 'base'}", f"--out_dir={tmp_path}"])
