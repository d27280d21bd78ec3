"""`Engine` and `Stream`: generation from text to text."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache
from jax.typing import DTypeLike

from infer.engine.device.capacity import check_cache_tokens
from infer.engine.device.compiler import Progress
from infer.engine.intake import Intake, as_batch
from infer.engine.loop import Loop
from infer.engine.options import Request
from infer.engine.speculation import setup
from infer.engine.transcript import Completion, Transcript
from infer.text.messages import Messages
from infer.text.tokenizer import Tokenizer
from models.files import hub
from models.loading import load_with_folders
from models.parallel.split import mesh_of, split
from models.text.base import LanguageModel

type Prompt = str | Sequence[int] | Request


def keep_compiled_programs() -> None:
    """Turns on JAX's compilation cache, unless the user has given it a folder."""
    if jax.config.jax_compilation_cache_dir is None:
        compilation_cache.set_cache_dir(str(Path.home() / ".cache" / "pallas-kernels"))
        compilation_cache.reset_cache()


class Stream:
    """An iterator over pieces of new text, which join to `completion.text`.

    Its request is queued at once, and advances whenever any thread waits for the engine. Dropping
    the stream cancels it.
    """

    def __init__(self, loop: Loop, transcript: Transcript) -> None:
        self._loop, self._transcript = loop, transcript
        loop.submit([transcript])
        weakref.finalize(self, loop.cancel, [transcript])

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> str:
        transcript = self._transcript
        self._loop.wait(lambda: transcript.pieces or transcript.completion)
        if not transcript.pieces:
            transcript.result()  # Raises if the model failed.
            raise StopIteration
        return transcript.pieces.popleft()

    @property
    def completion(self) -> Completion:
        """The whole result. Generates whatever has not been read yet."""
        result = _completion(self._loop, self._transcript)
        self._transcript.pieces.clear()
        return result

    def cancel(self) -> None:
        """Ends the text where it is, from any thread. Its pages are free by the next step."""
        self._loop.cancel([self._transcript])


class Engine:
    """A model with its tokenizer, which serves many requests at once. Make one with `Engine.load`.

    Any thread may call any method, and all their requests share each step. Each method takes the
    options of `docs/inference.md` by keyword, such as `max_new_tokens=256`, `temperature=0`
    (greedy), `top_p`, `seed`, `stop`, `n`, `logprobs` and `json_schema`.
    """

    def __init__(
        self,
        model: LanguageModel,
        tokenizer: Tokenizer,
        progress: Progress = contextlib.nullcontext,
        *,
        cache_tokens: int | None = None,
        speculate: setup.Speculate = None,
        tensor_parallel: int = 1,
    ) -> None:
        model = split(model, mesh_of(tensor_parallel))
        drawn = min(model.vocabulary, tokenizer.size)
        runner, speculator = setup.runner_and_speculator(
            model, drawn, cache_tokens, progress, speculate
        )
        cache = runner.limits.pages * runner.limits.page_size, cache_tokens is not None
        self._tokenizer, self._loop = tokenizer, Loop(runner, speculator)
        self._intake = Intake(tokenizer, model.context, model.vocabulary, *cache)

    @classmethod
    def load(
        cls,
        source: hub.Source,
        dtype: DTypeLike = "auto",
        quantize: str | None = None,
        *,
        adapter: hub.Source | None = None,
        cache_tokens: int | None = None,
        speculate: hub.Source | None = None,
        tensor_parallel: int = 1,
        progress: Progress = contextlib.nullcontext,
    ) -> "Engine":
        """Opens a checkpoint as `models.load` does, and turns on JAX's compilation cache.

        Args:
          cache_tokens: the size of the KV cache, for all requests together. By default it follows
            the GPU's free memory, and takes up to 1 GiB on a CPU.
          speculate: "ngram" to draft tokens from each request's own text, or a smaller model with
            the same vocabulary to draft them. The output stays the same.
          tensor_parallel: how many of this host's devices share the model and the cache.
          progress: `with progress(label):` surrounds each compilation.
        """
        check_cache_tokens(cache_tokens)
        keep_compiled_programs()
        model, folders = load_with_folders(
            source, dtype, quantize, adapter, mesh_of(tensor_parallel)
        )
        drafter = setup.opened(speculate, dtype, tokenizer := Tokenizer.read(*folders))
        return cls(model, tokenizer, progress, cache_tokens=cache_tokens, speculate=drafter)

    def generate(self, prompts: Prompt | Sequence[Prompt], **options: Any) -> list[Completion]:
        """Continues each prompt as if it were alone. No chat template is applied.

        A prompt is text, token ids or a `Request`. With `n`, a prompt's completions are adjacent.
        """
        call = self._intake.call(options)
        return list(self._run([t for p in as_batch(prompts) for t in call.transcripts(p, False)]))

    def stream(self, prompt: Prompt, **options: Any) -> Stream:
        """Continues one prompt, piece by piece."""
        return self._stream(prompt, False, options)

    def chat(
        self, messages: Messages | Request | Sequence[Messages | Request], **options: Any
    ) -> Any:
        """Answers a list of `{"role": ..., "content": ...}` through the model's chat template.

        It also takes `tools` and `template_arguments`. A list of chats, or an `n` above 1, gives a
        list of completions.
        """
        is_batch = isinstance(messages, list | tuple) and bool(messages)
        is_batch = is_batch and isinstance(messages[0], list | tuple | Request)  # type: ignore[index]
        call, chats = self._intake.call(options), as_batch(messages) if is_batch else [messages]
        results = list(self._run([t for chat in chats for t in call.transcripts(chat, True)]))
        return results if is_batch or len(results) > 1 else results[0]

    def stream_chat(self, messages: Messages | Request, **options: Any) -> Stream:
        """As `chat`, piece by piece."""
        return self._stream(messages, True, options)

    def warm_up(self) -> None:
        """Compiles every program now, so that no later request waits for one."""
        self._loop.warm_up()

    def update_weights(self, model: LanguageModel) -> None:
        """Takes the weights of a model of the same shapes and dtypes, with no compilation.

        On one device the arrays are shared, not copied. Nothing that the old weights computed is
        reused.
        """
        self._loop.set_weights(self._loop.runner.checked_weights(model))

    def _stream(self, request: Any, chat: bool, options: dict[str, Any]) -> Stream:
        transcript, *others = self._intake.call(options, streams=True).transcripts(request, chat)
        if others:
            raise ValueError("a stream has one completion, so n must be 1")
        return Stream(self._loop, transcript)

    def _run(self, transcripts: list[Transcript]) -> Iterator[Completion]:
        """Yields the completions in order."""
        try:
            self._loop.submit(transcripts)
            for transcript in transcripts:
                yield _completion(self._loop, transcript)
        finally:
            self._loop.cancel(transcripts)


def _completion(loop: Loop, transcript: Transcript) -> Completion:
    loop.wait(lambda: transcript.completion)
    return transcript.result()
