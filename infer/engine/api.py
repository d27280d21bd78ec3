"""Generation from text to text."""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache
from jax.typing import DTypeLike

from infer.engine.decoder import Decoder, Progress
from infer.engine.sampling import Options, Sampler, row_keys
from infer.engine.transcript import Completion, Transcript
from infer.text.tokenizer import Messages, Tokenizer
from models.files import hub
from models.loading import load_with_folder
from models.text.base import LanguageModel

_BATCH = 64  # More prompts than this run in several batches.


def keep_compiled_programs() -> None:
    """Turns on JAX's compilation cache, unless the user has given it a folder."""
    if jax.config.jax_compilation_cache_dir is None:
        compilation_cache.set_cache_dir(str(Path.home() / ".cache" / "pallas-kernels"))
        compilation_cache.reset_cache()


class Stream:
    """An iterator over pieces of new text, which join to `completion.text`."""

    def __init__(self, pieces: Iterator[str], transcript: Transcript) -> None:
        self._pieces, self._transcript = pieces, transcript

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> str:
        return next(self._pieces)

    @property
    def completion(self) -> Completion:
        """The whole result. Generates whatever has not been read yet."""
        collections.deque(self._pieces, maxlen=0)
        if self._transcript.completion is None:
            raise RuntimeError("this stream was interrupted")
        return self._transcript.completion


class Engine:
    """A model with its tokenizer. Make one with `Engine.load`.

    Each method takes these options by keyword: `max_new_tokens=256`, `temperature=0` (greedy),
    `top_k=0` (all), `top_p=1`, `seed=None`, and `stop`, a string or a list of them.
    """

    def __init__(
        self,
        model: LanguageModel,
        tokenizer: Tokenizer,
        progress: Progress = contextlib.nullcontext,
    ) -> None:
        self._tokenizer, self._context, self._vocabulary = (
            tokenizer,
            model.context,
            model.vocabulary,
        )
        self._decoder = Decoder(model, min(model.vocabulary, tokenizer.size), progress)

    @classmethod
    def load(
        cls,
        source: hub.Source,
        dtype: DTypeLike = "auto",
        quantize: str | None = None,
        *,
        adapter: hub.Source | None = None,
        progress: Progress = contextlib.nullcontext,
    ) -> "Engine":
        """Opens a checkpoint as `models.load` does, and turns on JAX's compilation cache.

        Args:
          progress: `with progress(label):` surrounds each compilation.
        """
        keep_compiled_programs()
        model, folder = load_with_folder(source, dtype, quantize, adapter)
        return cls(model, Tokenizer.read(folder), progress)

    def generate(self, prompts: str | Sequence[str], **options: Any) -> list[Completion]:
        """Continues each prompt as if it were alone. No chat template is applied."""
        prompts = [prompts] if isinstance(prompts, str) else prompts
        encoded = [self._tokenizer.encode(prompt, self._context) for prompt in prompts]
        settings = self._checked(encoded, options)
        keys, completions = row_keys(settings.seed, encoded), []
        for first in range(0, len(encoded), _BATCH):
            batch = slice(first, first + _BATCH)
            transcripts, pieces = self._start(encoded[batch], keys[batch], settings)
            completions += [Stream(pieces, transcript).completion for transcript in transcripts]
        return completions

    def stream(self, prompt: str, **options: Any) -> Stream:
        """Continues one prompt, piece by piece."""
        return self._stream(self._tokenizer.encode(prompt, self._context), options)

    def chat(self, messages: Messages, **options: Any) -> Completion:
        """Answers a list of `{"role": ..., "content": ...}` through the model's chat template."""
        return self.stream_chat(messages, **options).completion

    def stream_chat(self, messages: Messages, **options: Any) -> Stream:
        """As `chat`, piece by piece."""
        return self._stream(self._tokenizer.encode_chat(messages, self._context), options)

    def _stream(self, prompt: list[int], options: dict[str, Any]) -> Stream:
        settings = self._checked([prompt], options)
        [transcript], pieces = self._start([prompt], row_keys(settings.seed, [prompt]), settings)
        return Stream(pieces, transcript)

    def _checked(self, prompts: list[list[int]], options: dict[str, Any]) -> Options:
        settings = Options(**options)
        settings.check()
        for prompt in prompts:
            if not 0 < len(prompt) < self._context:
                raise ValueError(
                    f"the prompt has {len(prompt)} tokens, but a context of {self._context} "
                    f"takes 1 to {self._context - 1}"
                )
            self._tokenizer.check_embedded(max(prompt), self._vocabulary)
        return settings

    def _start(
        self, prompts: list[list[int]], keys: np.ndarray, options: Options
    ) -> tuple[list[Transcript], Iterator[str]]:
        """Returns each row's transcript, and the pieces of text whose reading fills them."""
        clock = self._decoder.clock
        rows = [Transcript(self._tokenizer, p, options, self._context, clock) for p in prompts]
        steps = self._decoder.run(prompts, Sampler.of(options, keys), max(r.limit for r in rows))

        def pieces() -> Iterator[str]:
            while not all(row.completion for row in rows):
                yield from filter(None, map(Transcript.push, rows, next(steps)))
            steps.close()  # Frees the cache.

        return rows, pieces()
