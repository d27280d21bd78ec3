"""The command `python -m infer.generate`."""

import collections
import contextlib
import dataclasses
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
from rich.console import Console

if __name__ == "__main__":
    from pallas_kernels.shadowing import exit_if_hidden

    exit_if_hidden()

from configs.command import implementation, note, plain_errors, some
from configs.parse import parse, several
from infer.chat.template import parsed_flag, unused
from infer.data import prompts, results
from infer.data.answering import answer
from infer.engine.api import Engine, Stream
from infer.engine.intake import is_chat
from infer.engine.options import Options, Request

_TEXT_ON_TERMINAL = threading.Event()
# These settings may differ when a rerun goes on with an unfinished --output.
_INCIDENTAL = {"input", "output", "prompt", "image"}
_INCIDENTAL |= {"dtype", "implementation", "cache_tokens", "speculate"}


@dataclasses.dataclass(frozen=True)
class Command(Options):
    """Generates text from a language model in the Hugging Face format.

    Args:
      model: A Hugging Face hub id, or a folder.
      prompt: The text to continue, or with --chat the question.
      chat: Put the prompt through the model's chat template.
      image: A picture to show before the question. It implies --chat, and may be repeated.
      interactive: Chat, reading one message from each line of standard input.
      system: A system message for chats.
      dtype: bfloat16, float16 or float32; auto suits the device.
      quantize: int8, int4 or fp8, to round the weights as they load. Join activations, cache or
        head to it with +, or give those alone, to round them too.
      adapter: A LoRA adapter to put on the model: a hub id, or a folder.
      implementation: auto, pallas (the kernels, or an error), interpret or xla.
      explain: List each op with its shapes and implementation, instead of generating.
      input: A JSONL file with a prompt or a chat on each line, a JSON array of those, or - for
        standard input.
      output: A file for the results of --input; by default standard output. If the same command
        left it unfinished, it goes on.
      cache_tokens: The size of the KV cache; by default it follows the free memory.
      template_arguments: For the chat template, such as {"enable_thinking": false}.
      speculate: What drafts tokens: ngram, mtp (the checkpoint's own head) or a smaller model.
      tensor_parallel: How many of this host's GPUs share the model and the cache.
    """

    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct"
    prompt: str = ""
    chat: bool = False
    image: str | tuple[str, ...] = ()
    interactive: bool = False
    system: str = ""
    dtype: str = "auto"
    implementation: str = "auto"
    explain: bool = False
    quantize: str | None = None
    adapter: str = ""
    input: str = ""
    output: str = ""
    cache_tokens: int | None = None
    template_arguments: str = ""
    json_schema: str = ""
    speculate: str = ""
    tensor_parallel: int = 1

    @property
    def options(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(Options)}
        return values | {"json_schema": self.json_schema or None}

    @property
    def chat_options(self) -> dict[str, Any]:
        return {"template_arguments": parsed_flag("template_arguments", self.template_arguments)}

    def check(self) -> None:
        Options(**self.options).check()
        parsed_flag("template_arguments", self.template_arguments)
        if self.input and self.interactive:
            raise ValueError("give either --input or --interactive")
        if self.input and self.image:
            raise ValueError(
                "--image is for one question; with --input, put images in the messages"
            )
        if missing := [path for path in self.images if not path.is_file()]:
            raise FileNotFoundError(f"the image {missing[0]} is not a file")
        scored = self.logprobs is not None or self.prompt_logprobs
        if not self.input and (self.output or self.n > 1 or scored):
            raise ValueError("--output, --n and log-probabilities need --input, which writes JSONL")

    @property
    def images(self) -> list[Path]:
        return [Path(each).expanduser() for each in several(self.image)]

    def question(self, text: str, with_images: bool = True) -> dict[str, Any]:
        images = [{"type": "image", "image": path} for path in self.images if with_images]
        content = [*images, {"type": "text", "text": text}] if images else text
        return {"role": "user", "content": content}

    @property
    def opening(self) -> list[dict[str, Any]]:
        return [{"role": "system", "content": self.system}] if self.system else []


def main(arguments: Sequence[str] | None = None) -> None:
    with plain_errors():
        command = parse(Command, "generate", arguments)
        command.check()
        with implementation(command.implementation):
            _run(command)


def _run(command: Command) -> None:
    if not command.input or command.explain:
        with _engine(command, bool(command.image)) as engine:
            return _answer(engine, command)
    lines = prompts.read(command.input)
    settings = {k: v for k, v in dataclasses.asdict(command).items() if k not in _INCIDENTAL}
    expected = results.expected(lines, settings)
    pictures = any(line.pictures for line in lines)
    with results.opened(command.output, expected) as out, _engine(command, pictures) as engine:
        given = [line.request for line in lines]
        prepared = engine.prepare(_as_chats(engine, command, given), **command.options)
        failures = answer(engine, lines, prepared, expected, out)
    if failures:
        raise ValueError(f"{len(failures):,} of {len(lines):,} lines failed. {failures[0]}")


@contextlib.contextmanager
def _engine(command: Command, pictures: bool) -> Iterator[Engine]:
    note(f"Loading {command.model} on {jax.devices()[0].device_kind}")
    engine = Engine.load(
        command.model,
        command.dtype,
        command.quantize,
        adapter=command.adapter,
        cache_tokens=command.cache_tokens,
        speculate=command.speculate,
        tensor_parallel=command.tensor_parallel,
        pictures=pictures,
        progress=_progress,
    )
    if engine.warning:
        note(engine.warning)
    if keys := unused(engine.tokenizer.templates, command.chat_options["template_arguments"]):
        note(f"The chat template does not read {some(sorted(keys))}.")
    yield engine
    if command.speculate and not command.explain:
        counts = engine.statistics()
        accepted = f"{counts.accepted_tokens:,} of {counts.drafted_tokens:,}"
        note(f"{accepted} drafted tokens were accepted")


def _answer(engine: Engine, command: Command) -> None:
    if command.interactive and not command.explain:
        if engine.tokenizer.template is None:
            raise ValueError(f"--interactive needs a chat template, and {command.model} has none")
        return _converse(engine, command)
    prompt: Any = [command.question(command.prompt)] if command.image else command.prompt
    [request] = _as_chats(engine, command, [Request(prompt)])
    if command.explain:
        [[state, *_]] = engine.prepare([request], **command.options)
        _explain(engine, len(state.prompt))
    else:
        stream = engine.stream_chat if is_chat(request.prompt) else engine.stream
        _show(stream(request, **command.options))


def _as_chats(engine: Engine, command: Command, requests: list[Request]) -> list[Request]:
    """Applies --chat, --system and --template_arguments to the requests that can take them."""
    has_template = engine.tokenizer.template is not None
    if command.chat and not has_template:
        note("This model has no chat template, so it continues the prompt as it is.")

    def with_chat_settings(request: Request) -> Request:
        prompt: Any = request.prompt
        if command.chat and has_template and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        if not is_chat(prompt):
            return request
        opening = [] if prompt[0].get("role") == "system" else command.opening
        return Request([*opening, *prompt], **command.chat_options | request.options)

    requests = list(map(with_chat_settings, requests))
    if (command.system or command.template_arguments) and not any(
        is_chat(each.prompt) for each in requests
    ):
        note("--system and --template_arguments have no effect on a plain prompt; see --chat.")
    return requests


def _converse(engine: Engine, command: Command) -> None:
    note("Type a message and press Enter. Ctrl-D ends the chat, and /reset starts a new one.")
    messages = command.opening
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return note("")
        if line.strip() == "/reset":
            messages = command.opening
        elif line.strip():
            text = line.lstrip("\ufeff").rstrip("\r\n")
            asked = [*messages, command.question(text, with_images=messages == command.opening)]
            try:
                stream = engine.stream_chat(asked, **command.options, **command.chat_options)
            except ValueError as error:
                note(f"error: {error}. The chat is as it was; /reset starts a new one.")
                continue
            _show(stream)
            messages = [*asked, stream.completion.message or {}]


def _show(stream: Stream) -> None:
    for piece in stream:
        print(piece, end="", flush=True)
        if sys.stdout.isatty():
            _TEXT_ON_TERMINAL.set()
    _TEXT_ON_TERMINAL.clear()
    print(flush=True)
    result = stream.completion
    note(
        f"{len(result.token_ids)} tokens, ended by {result.finish_reason}; "
        f"first token in {result.seconds_to_first_token * 1000:.0f} ms, "
        f"then {result.tokens_per_second:.1f} tokens/s"
    )


def _explain(engine: Engine, prompt_length: int) -> None:
    for program, choices in engine.explain(prompt_length).items():
        print(program)
        for choice, count in collections.Counter(choices).items():
            print(f"{count:5} × {choice.op}({choice.operands})")
            print(f"          {choice.implementation}: {choice.reason}")


@contextlib.contextmanager
def _progress(label: str) -> Iterator[None]:
    """Shows a spinner, except in the middle of a text, whose line it would erase."""
    start = time.perf_counter()
    if _TEXT_ON_TERMINAL.is_set():
        yield
        return
    with Console(stderr=True).status(label):
        yield
    note(f"{label}: {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
