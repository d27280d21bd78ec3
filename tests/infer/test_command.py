import io
import json
from pathlib import Path

import pytest

from configs.parse import parse
from infer import Engine
from infer.engine.request_state import RequestState
from infer.generate import Command, main
from tests.checkpoints import with_chat
from tests.support import ON_GPU

PRESETS = Path(__file__).parents[2] / "configs" / "generate"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(with_chat("llama3", tmp_path_factory.mktemp("command")))


def settings(*arguments):
    return parse(Command, "generate", list(arguments))


@pytest.mark.parametrize(
    "preset", ["Llama-3.2-1B", *(file.stem for file in sorted(PRESETS.iterdir()))]
)
def test_presets(preset):
    command = settings("--config", preset)
    assert preset.lower() in command.model.lower()
    assert command.prompt
    command.check()


def test_flags_win_wherever_they_stand():
    command = settings("--temperature", "0", "--config", "gpt2", "--top_k=7")
    assert (command.temperature, command.top_k, command.max_new_tokens) == (0, 7, 128)


TEXTS = ["a: b", "null", "007", "[INST]", "{}", " a ", "${HOME}", "#", "-", "-x", "---", "no", "~"]


@pytest.mark.parametrize("text", TEXTS)
def test_text_stays_text(text, tmp_path):
    values = {"prompt": text, "system": text, "stop": text}
    (tmp_path / "one.yaml").write_text(json.dumps(values))
    (tmp_path / "list.yaml").write_text(json.dumps(values | {"stop": [text]}))
    flags = [each for key in values for each in (f"--{key}", text)]
    for arguments in flags, *(["--config", str(file)] for file in tmp_path.iterdir()):
        command = settings(*arguments)
        assert (command.prompt, command.system, command.stops) == (text, text, (text,))


def test_null_in_a_file_is_the_default(tmp_path):
    (tmp_path / "a.yaml").write_text("system: null\nmodel: ~\ntemperature:\nstop: Null\nseed: NULL")
    assert settings("--config", str(tmp_path / "a.yaml"), "--prompt", "") == Command()


def test_stop_flags():
    assert settings("--stop", "a: b").stops == ("a: b",)
    assert settings("--stop", "\n").stops == ("\n",)
    assert settings("--stop", "[1]", "--stop", "###", "--stop=007").stops == ("[1]", "###", "007")


def test_file_saved_on_windows(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text(
        "temperature: 3e-4\nprompt: héllo\nchat: True\nstop: end\n", "utf-8-sig", newline="\r\n"
    )
    command = settings("--config", str(path))
    assert command == Command(temperature=3e-4, prompt="héllo", chat=True, stop=command.stop)
    assert command.stops == ("end",)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("temprature: 1", "temprature"),
        ("top_k: many", "top_k"),
        ("version: 2\nnew_key: 1", "version 2"),
        ("top_k: 1\ntop_k: 2", "top_k"),
        ("top_k: !!python/name:os.getcwd", "top_k"),
        ("- a list", "mine.yaml"),
        ("", "must hold lines"),
    ],
)
def test_bad_files(text, message, tmp_path):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        settings("--config", str(tmp_path / "mine.yaml"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--config", "nope"], "no preset: gemma-2-2b, "),
        (["--config"], "--config: expected one argument"),
        (["--temp", "1"], "--temp"),
        (["--adapter", "a", "--adapter=b"], "--adapter is given more than once"),
        (["--config", "gpt2", "--config", "gpt2"], "--config is given more than once"),
        (["--top_p", "2"], "top_p must be"),
        (["--dtype", "int3"], "int3"),
        (["--implementation", "cuda"], "cuda"),
        (["--dtype", "float32", "--implementation", "pallas"], "cannot use implementation="),
    ],
)
def test_errors_are_one_line(folder, arguments, message):
    with pytest.raises(SystemExit, match=f"^error: .*{message}.*$"):
        main(["--model", folder, "--prompt", "a", *arguments])


@pytest.mark.slow
def test_text_goes_to_stdout_and_progress_to_stderr(folder, capsys):
    main(["--model", folder, "--prompt", "abc", "--max_new_tokens", "9"])
    out, err = capsys.readouterr()
    assert out == Engine.load(folder).generate("abc", max_new_tokens=9)[0].text + "\n"
    assert all(part in err for part in ("Compiling decode", "first token in", "tokens/s"))


def test_interactive_chat_remembers_and_survives_errors(folder, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"hi\n{'x' * 70}\nmore\n/reset\nhi\n"))
    main(["--model", folder, "--interactive", "--max_new_tokens", "6"])
    out, err = capsys.readouterr()
    first, second, third = out.splitlines()
    turns = [("user", "hi"), ("assistant", first), ("user", "more")]
    messages = [{"role": role, "content": content} for role, content in turns]
    assert second == Engine.load(folder).chat(messages, max_new_tokens=6).text
    assert third == first
    assert "context of 64" in err


def test_explain(folder, capsys):
    main(
        ["--model", folder, "--prompt", "a", "--explain", "--implementation=XLA", "--dtype=float32"]
    )
    out = capsys.readouterr().out
    shortest_step = 512 if ON_GPU else 64
    assert f"1 × paged_attention(q float32[{shortest_step}, 2, 32]" in out
    assert "\n          xla: requested" in out


def test_a_file_of_prompts_and_chats(folder, tmp_path, capsys):
    messages = [{"role": "user", "content": "hi"}]
    lines = [
        {"prompt": "abc", "id": "é"},
        {"messages": messages, "n": 2},
        {"prompt": [1], "logprobs": 1},
    ]
    path, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    path.write_text("\n\n".join(map(json.dumps, lines)), "utf-8-sig", newline="\r\n")
    flags = ["--model", folder, "--input", str(path), "--output", str(output), "--max_new_tokens=4"]
    main(flags)
    results, engine = list(map(json.loads, output.read_text().splitlines())), Engine.load(folder)
    assert [result["line"] for result in results] == [1, 3, 3, 5]
    assert results[0]["id"] == "é"
    assert results[1]["text"] == engine.chat(messages, max_new_tokens=4).text
    assert len(results[3]["logprobs"]) == len(results[3]["token_ids"])
    assert not capsys.readouterr().out
    with pytest.raises(SystemExit, match="exists"):
        main(flags)


def test_an_array_of_prompts_whose_results_are_printed_in_order(folder, tmp_path, capsys):
    prompts = [{"prompt": "a", "max_new_tokens": 9}, "b", {"prompt": "c", "max_new_tokens": 0}]
    (tmp_path / "in.json").write_text(json.dumps(prompts, indent=2))
    main(
        ["--model", folder, f"--input={tmp_path / 'in.json'}", "--max_new_tokens=1", "--ignore_eos"]
    )
    results = map(json.loads, capsys.readouterr().out.splitlines())
    assert [(each["line"], len(each["token_ids"])) for each in results] == [(1, 9), (2, 1), (3, 0)]


@pytest.mark.slow
def test_a_failure_or_a_kill_loses_only_its_own_lines(folder, tmp_path, monkeypatch):
    limits = 40, 2, 3, 12  # Line 4 outlasts a GPU's first burst, so it is written after 2 and 3.
    lines = [{"prompt": [i + 1], "max_new_tokens": n, "n": 2} for i, n in enumerate(limits)]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    output = tmp_path / "out"
    flags = ["--model", folder, f"--input={tmp_path / 'in'}", f"--output={output}", "--ignore_eos"]
    push, pushed = RequestState.push, set()

    def stored():
        return list(map(json.loads, output.read_text().splitlines()))

    def failing(state, token, *others):
        pushed.add(state.prompt[0])
        if is_killed and state.drawn == 30:
            raise KeyboardInterrupt
        push(state, -1 if is_overflowing and state.prompt == [3] else token, *others)

    monkeypatch.setattr(RequestState, "push", failing)
    is_killed = is_overflowing = True
    with pytest.raises(SystemExit, match="130"):
        main(flags)
    assert sorted(each["line"] for each in stored()) == [2, 2, 3, 3, 4, 4]
    output.write_text(output.read_text()[:-9])  # The kill came in the middle of a line.
    with pytest.raises(SystemExit, match="holds other results"):
        main([*flags, "--temperature=1"])

    is_killed = False
    pushed.clear()
    with pytest.raises(SystemExit, match=r"1 of 4 lines failed\. .*in, line 3: .* not finite"):
        main(flags)
    assert pushed == {1, 3, 4}
    assert [each["line"] for each in stored() if "error" in each] == [3, 3]
    is_overflowing = False
    main(flags)
    assert [len(each["token_ids"]) for each in stored()] == [n for n in limits for _ in "ab"]
    assert {file.name for file in tmp_path.iterdir()} == {"in", "out"}


@pytest.mark.parametrize("text", ["mine", '{"line": 1}\n', '{"text": "a"}\n'])
def test_another_file_is_never_replaced(text, tmp_path):
    (tmp_path / "in").write_text('{"prompt": "a"}')
    (tmp_path / "out").write_text(text)
    with pytest.raises(SystemExit, match="exists, and holds other results"):
        main(["--model=absent", f"--input={tmp_path / 'in'}", f"--output={tmp_path / 'out'}"])
    assert (tmp_path / "out").read_text() == text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("abc", "line 2 is not JSON"),
        ('{"text": "a"}', 'line 2: .*"prompt" or "messages"'),
        ('{"prompt": "a", "max_tokens": 1}', "line 2: .*nearest is 'max_new_tokens'"),
        ('{"prompt": [99]}', "line 2: the prompt has the id 99"),
    ],
)
def test_a_bad_line_is_named_before_anything_is_written(folder, line, message, tmp_path):
    (tmp_path / "in").write_text(f'{{"prompt": "a"}}\n{line}\n')
    with pytest.raises(SystemExit, match=message):
        main(["--model", folder, f"--input={tmp_path / 'in'}", f"--output={tmp_path / 'out'}"])
    assert not (tmp_path / "out").exists()
