"""The command `python -m infer.generate`."""

import collections
import contextlib
import dataclasses
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from rich.console import Console

from configs.command import implementation, note, plain_errors
from configs.parse import parse
from infer.engine.api import Engine, Stream
from infer.engine.sampling import Options, Sampler


@dataclasses.dataclass(frozen=True)
class Command(Options):
    """Generates text from a Llama, Mistral, Qwen or GPT-2 checkpoint.

    Args:
      model: A Hugging Face hub id, or a folder.
      prompt: The text to continue, or with --chat the question.
      chat: Put the prompt through the model's chat template.
      interactive: Chat, reading one message from each line of standard input.
      system: A system message for chats.
      dtype: bfloat16, float16 or float32; auto suits the device.
      quantize: int8, int4 or fp8, to round the weights as they load.
      adapter: A LoRA adapter to put on the model: a hub id, or a folder.
      implementation: auto, pallas (the kernels, or an error), interpret or xla.
      explain: List each op with its shapes and implementation, instead of generating.
    """

    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct"
    prompt: str = ""
    chat: bool = False
    interactive: bool = False
    system: str = ""
    dtype: str = "auto"
    implementation: str = "auto"
    explain: bool = False
    quantize: str | None = None
    adapter: str = ""

    @property
    def options(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(Options)}

    @property
    def opening(self) -> list[dict[str, str]]:
        return [{"role": "system", "content": self.system}] if self.system else []


def main(arguments: Sequence[str] | None = None) -> None:
    with plain_errors():
        command = parse(Command, "generate", arguments)
        command.check()
        with implementation(command.implementation):
            _run(command)


def _run(command: Command) -> None:
    note(f"Loading {command.model} on {jax.devices()[0].device_kind}")
    engine = Engine.load(
        command.model, command.dtype, command.quantize, adapter=command.adapter, progress=_progress
    )
    tokenizer, context = engine._tokenizer, engine._context
    if command.interactive and not command.explain:
        if tokenizer.template is None:
            raise ValueError(f"--interactive needs a chat template, and {command.model} has none")
        return _converse(engine, command)

    if command.chat and tokenizer.template:
        messages = [*command.opening, {"role": "user", "content": command.prompt}]
        prompt = tokenizer.encode_chat(messages, context)
    else:
        if command.chat:
            note("This model has no chat template, so it continues the prompt as it is.")
        prompt = tokenizer.encode(command.prompt, context)
    stream = engine._stream(prompt, command.options)
    if command.explain:
        _explain(engine, prompt, command)
    else:
        _show(stream)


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
            asked = [*messages, {"role": "user", "content": line.strip()}]
            try:
                stream = engine.stream_chat(asked, **command.options)
            except ValueError as error:
                note(f"error: {error}. The chat is as it was; /reset starts a new one.")
                continue
            _show(stream)
            messages = [*asked, {"role": "assistant", "content": stream.completion.text}]


def _show(stream: Stream) -> None:
    for piece in stream:
        print(piece, end="", flush=True)
    print(flush=True)
    result = stream.completion
    wait, rate = result.seconds_to_first_token, result.tokens_per_second
    note(
        f"{len(result.token_ids)} tokens, ended by {result.finish_reason}; "
        f"first token in {wait * 1000:.0f} ms, then {rate:.1f} tokens/s"
    )


def _explain(engine: Engine, prompt: list[int], options: Options) -> None:
    sampler = Sampler.of(options, np.zeros((1, 2), np.uint32))
    for program, choices in engine._decoder.explain([prompt], sampler).items():
        print(program)
        for choice, count in collections.Counter(choices).items():
            print(f"{count:5} × {choice.op}({choice.operands})")
            print(f"          {choice.implementation}: {choice.reason}")


@contextlib.contextmanager
def _progress(label: str) -> Iterator[None]:
    start = time.perf_counter()
    with Console(stderr=True).status(label):
        yield
    note(f"{label}: {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
