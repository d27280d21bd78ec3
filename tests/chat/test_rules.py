"""The rules that every chat format keeps, on seeded random chats and answers."""

import itertools
import json
import random

import jsonschema
import numpy as np
import pytest

from infer.chat.formats import FORMATS
from infer.chat.formats.generic import Generic
from infer.chat.prompt import as_message
from infer.chat.targets import prompt_and_answer
from infer.chat.tools import Function, Toolbox
from infer.data import records
from infer.data.render import Renderer
from infer.engine.grammar import Grammars
from infer.text.rules import json_rule
from tests.chat.templates import TEMPLATES, encoder_of

pytestmark = pytest.mark.parametrize("name", TEMPLATES)

SCHEMA = {
    "type": "object",
    "properties": {
        "port": {"type": "string", "maxLength": 30},
        "code": {"type": "string", "pattern": "^[0-9]{1,3}$"},
        "unit": {"$ref": "#/$defs/unit"},
        "note": {"anyOf": [{"type": "string", "minLength": 1, "maxLength": 5}, {"type": "null"}]},
        "days": {"type": "array", "items": {"$ref": "#/$defs/unit"}, "maxItems": 2},
        "either": {"type": ["string", "integer"], "maxLength": 2, "minimum": 0, "maximum": 9},
        "is_high": {"type": "boolean"},
    },
    "$defs": {"unit": {"type": "string", "enum": ["m", "7"]}},
    "required": ["port", "unit"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "tide", "parameters": SCHEMA, "strict": True}},
    {"type": "function", "function": {"name": "now", "description": "Time", "strict": True}},
]
QUESTION = {"role": "user", "content": "Tide?"}


def call(port):
    arguments = {"port": port, "unit": "7", "days": ["m"]}
    return {"type": "function", "function": {"name": "tide", "arguments": arguments}}


def written(encoder, answer):
    """What the model writes for an answer, as the parser gets it."""
    _, text = prompt_and_answer(encoder, encoder.turns([QUESTION, answer]), TOOLS, {})
    ids = encoder.tokenizer.encode_rendered([text])[0]
    ids = list(itertools.takewhile(lambda token: token not in encoder.tokenizer.eos_ids, ids))
    return encoder.tokenizer.decode(ids)


def fragments(encoder):
    """Whole answers, their halves, and every tag."""
    answer = {"role": "assistant", "content": ""}
    whole = [written(encoder, answer | {"tool_calls": [call(x)]}) for x in ("a", "</tool_call>")]
    whole += [written(encoder, answer | {"content": "b", "reasoning_content": "c"})]
    halves = [x[part] for x in whole for part in (slice(len(x) // 2), slice(len(x) // 2, None))]
    return [*whole * 3, *halves, *filter(None, encoder.format.tags), *" \n<{[;aé"]


def essence(message):
    functions = (each["function"] for each in message.get("tool_calls", ()))
    calls = [
        (x["name"], json.loads(a) if type(a := x["arguments"]) is str else a) for x in functions
    ]
    return message.get("reasoning_content", ""), message["content"], calls


def random_answers(encoder, count):
    rng, pieces = random.Random(0), fragments(encoder)
    return ["".join(rng.choices(pieces, k=rng.randint(0, 5))) for _ in range(count)]


def random_chat(rng, thinks=True):
    """Each text is a word that no other has."""
    words = (f"w{i}w" for i in itertools.count())

    def answer(**others):
        thinking = {"reasoning_content": next(words)} if thinks and rng.random() < 0.5 else {}
        return {"role": "assistant", "content": next(words), **thinking, **others}

    roles = rng.choice([[], ["system"], ["system", "developer"]])
    messages = [{"role": role, "content": next(words)} for role in roles]
    for _ in range(rng.randint(1, 3)):
        roles = rng.choice([["user"], ["user"], ["User", "human"], ["developer", "user"]])
        messages += [{"role": role, "content": next(words)} for role in roles]
        for _ in range(rng.randint(0, 2)):
            calls = [call(next(words)) | {"id": f"c{i}"} for i in range(rng.randint(1, 2))]
            messages.append(answer(tool_calls=calls, **rng.choice([{}, {"content": ""}])))
            results = [{"tool_call_id": each["id"], "content": next(words)} for each in calls]
            messages += [{"role": "tool", **each} for each in reversed(results)]
        messages.append(answer())
    return messages


def test_every_format_has_a_template(name):
    kinds = {type(encoder_of(each).format) for each in TEMPLATES}
    assert kinds == {*FORMATS, Generic} and encoder_of(name).format.reads_calls


def test_a_streamed_answer_joins_to_the_whole(name):
    encoder, rng, calls = encoder_of(name), random.Random(1), 0
    for text in random_answers(encoder, 200):
        prompt = encoder.prompt([QUESTION], 9999, rng.choice([TOOLS, TOOLS, None]))
        whole = essence(prompt.message(text))
        for share in 0.1, 1:
            cuts = [0, *(i for i in range(len(text) + 1) if rng.random() < share), len(text)]
            parser = prompt.parser()
            pieces = (text[start:end] for start, end in itertools.pairwise(cuts))
            parts = [part for piece in pieces for part in parser.feed(piece, False)]
            assert essence(as_message(parts + parser.feed("", True))) == whole, text
        calls += len(whole[2])
    assert calls > 10


def test_whatever_is_returned_is_accepted_as_history(name):
    encoder = encoder_of(name)
    prompt = encoder.prompt([QUESTION], 9999, TOOLS)
    for text in random_answers(encoder, 100):
        message = prompt.message(text)
        results = [{"tool_call_id": each["id"]} for each in message.get("tool_calls", ())]
        after = [{"role": "tool", "content": "3 m", **each} for each in results] or [QUESTION]
        assert encoder.prompt([QUESTION, message, *after], 9999, TOOLS).ids


def test_all_that_is_given_reaches_the_model(name):
    encoder, rng = encoder_of(name), random.Random(2)
    for _ in range(60):
        *messages, _ = random_chat(rng)
        text = encoder.render(messages, TOOLS)
        turns = encoder.turns(messages)
        question = max(i for i, each in enumerate(turns) if each["role"] == "user")
        wanted = ["tide", "now"]
        for i, message in enumerate(turns):
            calls = message.get("tool_calls", ())
            wanted += [each["function"]["arguments"]["port"] for each in calls]
            # Earlier thinking follows the template's rule. For gpt-oss, text beside a call is such.
            if i > question or not (calls and "<|call|>" in encoder.format.endings):
                wanted.append(message["content"])
            if i > question and ".split('</think>')[-1] }}" not in TEMPLATES[name]:
                wanted.append(message.get("reasoning_content", ""))
        assert [word for word in wanted if word not in text] == [], text


def test_training_has_the_prompts_of_inference_and_all_of_each_answer(name):
    encoder, rng = encoder_of(name), random.Random(3)
    renderer = Renderer(encoder.tokenizer, {}, 99_999)
    thinks = encoder.prompt([QUESTION], 9999).expected.thinking != "none"
    for _ in range(15):
        messages = random_chat(rng, thinks or name == "harmony")
        sequences, _ = renderer.sequences(
            records.parse({"messages": messages, "tools": TOOLS}, True)
        )
        answers = [
            (ids[:start], ids[start:end])
            for ids, trained, _ in sequences
            for start, end in np.flatnonzero(np.diff([0, *trained, 0])).reshape(-1, 2)
        ]
        turns = encoder.turns(messages)
        places = [i for i, turn in enumerate(turns) if turn["role"] == "assistant"]
        for i, (before, answer) in zip(places, answers, strict=True):
            prompt = encoder.prompt(turns[:i], 99_999, TOOLS)
            assert before == prompt.ids and answer[-1] in encoder.tokenizer.eos_ids
            [turn], _ = encoder.format.adapted([turns[i]], [])
            thinking, content, calls = essence(
                prompt.message(encoder.tokenizer.decode(answer[:-1]))
            )
            assert (thinking, content.strip(), calls) == essence(turn)


def test_every_form_of_data_gives_the_same_tokens(name):
    arguments = json.dumps(call("Cork")["function"]["arguments"])
    function = {"name": "tide", "arguments": arguments}
    ours = [QUESTION, {"role": "assistant", "tool_calls": [{"function": function}]}]
    ours += [{"role": "tool", "content": "3 m"}, {"role": "assistant", "content": "Low."}]
    turns = [("human", "Tide?"), ("function_call", json.dumps(function)), ("observation", "3 m")]
    theirs = [{"from": role, "value": text} for role, text in (*turns, ("gpt", "Low."))]
    flat = json.dumps([tool["function"] for tool in TOOLS])
    rows = {"messages": ours, "tools": TOOLS}, {"conversations": theirs, "tools": flat}
    renderer = Renderer(encoder_of(name).tokenizer, {}, 99_999)
    first, second = (renderer.sequences(records.parse(row, True)) for row in rows)
    assert first == second


def walk(prompt, grammars, wishes, rng):
    """Writes the wished-for tokens as far as the grammar lets it, and else random ones."""
    constraint, ids = grammars.start(prompt.grammar), []
    ends = sorted(prompt.tokenizer.eos_ids)
    for _ in range(900):
        mask = np.frombuffer(constraint.matcher.compute_bitmask(), np.uint8)
        allowed = np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist()
        wish = wishes.pop(0) if wishes else ends[0]
        if wish not in allowed:
            closing = [x for x in prompt.tokenizer.encode_rendered(['"}]\n'])[0] if x in allowed]
            wish = rng.choice(closing if closing and rng.random() < 0.3 else allowed)
        constraint.take(wish)
        assert constraint.error is None, prompt.tokenizer.decode(ids)
        ids += [wish] * (wish not in ends)
        if wish in ends or constraint.is_complete:
            return prompt.tokenizer.decode(ids)
    return None


@pytest.mark.slow
def test_a_strict_tools_arguments_fit_whatever_comes_before(name):
    encoder, rng, calls = encoder_of(name), random.Random(4), 0
    grammars = Grammars(encoder.tokenizer, encoder.tokenizer.size)
    functions = tuple(map(Function.of, TOOLS))
    asked = encoder.prompt([QUESTION], 9999, TOOLS)
    prompts = [
        asked,
        asked.expecting(tools=Toolbox(functions, is_single=True)),
        asked.expecting(tools=Toolbox(functions, is_required=True)),
        asked.expecting(content=json_rule({"type": "string"})),
    ]
    for text, prompt in zip(random_answers(encoder, 120), itertools.cycle(prompts)):
        wishes = encoder.tokenizer.encode_rendered([text])[0]
        wishes = [rng.randrange(256) if rng.random() < 0.01 else each for each in wishes]
        if (answer := walk(prompt, grammars, wishes, rng)) is None:
            continue
        _, content, found = essence(prompt.message(answer))
        for called, arguments in found:
            jsonschema.validate(arguments, prompt.expected.tools.named(called).schema)
        assert found or not prompt.expected.tools.is_required, answer
        assert found or not prompt.expected.content or type(json.loads(content)) is str, answer
        calls += len(found)
    assert calls > 10


def test_the_grammar_lets_the_model_write_as_it_was_trained(name):
    encoder = encoder_of(name)
    grammars = Grammars(encoder.tokenizer, encoder.tokenizer.size)
    prompt = encoder.prompt([QUESTION], 9999, TOOLS)
    thinks = prompt.expected.thinking != "none" or name == "harmony"
    thinking = {"reasoning_content": 'I use <tool_call>{"a"</tool_call> [TOOL'} if thinks else {}
    for others in {"content": "Low."}, {"content": "", "tool_calls": [call("Cork")]}:
        answer = {"role": "assistant", **thinking, **others}
        text = written(encoder, answer)
        assert walk(prompt, grammars, encoder.tokenizer.encode_rendered([text])[0], None) == text
        assert essence(prompt.message(text))[::2] == essence(answer)[::2]
