"""`Encoder`: from texts to vectors, and from pairs of texts to scores."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from jax.typing import DTypeLike

from infer.encoder.inputs import Input, InputMaker, checked_text
from infer.encoder.runner import Runner
from infer.engine.api import keep_compiled_programs
from infer.engine.device.compiler import Progress
from models.encoder.folder import EncoderFolder
from models.files import hub
from models.files.json_config import one_of

# A chunk of texts has about 16 full batches, so its last and part-filled ones cost little.
_CHUNK_CHARACTERS_PER_BATCH_TOKEN = 64
_CHARACTERS_PER_TEXT = 32  # A text counts as so much longer, for its frame and its result.


class Chunk(NamedTuple):
    """The results of consecutive texts."""

    vectors: np.ndarray  # float32 [texts, width]
    is_cut: list[bool]  # Whether each was past the limit.


@dataclasses.dataclass(frozen=True, eq=False)
class Encoder:
    """An embedding model or a reranker, with its tokenizer. Make one with `Encoder.load`.

    Any thread may call it. `embed`, `stream`, `rerank`, `warm_up`, `max_tokens` and the attributes
    below are public. The rest is for this project's server, and may change.

    Attributes:
      width: The size of a vector.
      reranks: Whether it is a cross-encoder, which has `rerank` in place of `embed`.
      prompts: The model's prompts, by their names.
    """

    width: int
    reranks: bool
    prompts: Mapping[str, str]
    default_prompt: str
    normalizes: bool
    inputs: InputMaker = dataclasses.field(repr=False)
    runner: Runner = dataclasses.field(repr=False)

    @classmethod
    def load(
        cls,
        source: hub.Source,
        dtype: DTypeLike = "auto",
        *,
        max_tokens: int | None = None,
        progress: Progress = contextlib.nullcontext,
    ) -> "Encoder":
        """Opens a hub id or a folder as sentence-transformers does.

        It turns on JAX's compilation cache.

        Args:
          dtype: as in `models.load`. The results are float32 in any case.
          max_tokens: the limit for a text or a pair, in place of the model's own.
          progress: `with progress(label):` surrounds each compilation.
        """
        keep_compiled_programs()
        folder = EncoderFolder.open(source)
        model = folder.read(dtype)
        inputs = InputMaker.read(folder, model, max_tokens)
        return cls(
            min(folder.general.positive("truncate_dim", int, model.width), model.width),
            folder.reranks,
            folder.prompts,
            folder.default_prompt,
            model.normalizes,
            inputs,
            Runner(model, inputs.limit, progress),
        )

    @property
    def max_tokens(self) -> int:
        """The most tokens of a text or a pair that the model reads, special ones included."""
        return self.inputs.limit

    def warm_up(self) -> None:
        """Compiles every program now, so that no later call waits for one."""
        self.runner.warm_up()

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        dimensions: int | None = None,
    ) -> np.ndarray:
        """Returns float32 `[texts, width]`, or `[width]` for one string.

        A text past `max_tokens` is cut, with a warning.

        Args:
          prompt_name: the name of one of `prompts`, such as "query", to put before each text.
          prompt: a text to put there instead.
          dimensions: keeps only so many first values. If the model's vectors have a length of 1,
            so do these.
        """
        listed = [texts] if isinstance(texts, str) else texts
        chunks = self.stream(listed, prompt_name=prompt_name, prompt=prompt, dimensions=dimensions)
        vectors = self._joined(chunks, dimensions or self.width)
        return vectors[0] if isinstance(texts, str) else vectors

    def stream(
        self,
        texts: Iterable[str],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        dimensions: int | None = None,
    ) -> Iterator[Chunk]:
        """Embeds any number of texts in flat memory, and yields their results in order."""
        if self.reranks:
            raise ValueError("this model is a cross-encoder: it reranks, and gives no embeddings")
        before = self.prompt(prompt_name, prompt)
        self.check_dimensions(dimensions)
        chunks = self._run(texts, "text", lambda some: self.inputs.texts(some, before))
        return (Chunk(self.shortened(each.vectors, dimensions), each.is_cut) for each in chunks)

    def rerank(self, query: str, documents: Iterable[str]) -> np.ndarray:
        """Returns a float32 score for each document, in their order. Higher is more relevant.

        A model with several labels gives `[documents, labels]`. A pair past `max_tokens` is cut,
        with a warning.
        """
        if not self.reranks:
            raise ValueError("this model gives embeddings; reranking needs a cross-encoder")
        first = self.default_prompt + checked_text(query, "the query")
        chunks = self._run(documents, "document", lambda some: self.inputs.pairs(first, some))
        scores = self._joined(chunks, self.width)
        return scores[:, 0] if self.width == 1 else scores

    def prompt(self, name: str | None, given: str | None = None) -> str:
        """Returns the text that goes before each input."""
        if name is None:
            return self.default_prompt if given is None else checked_text(given, "prompt")
        if given is not None:
            raise ValueError("give either prompt or prompt_name")
        if name not in self.prompts:
            raise ValueError(f"prompt_name must be {one_of(self.prompts)}, not {name!r:.80}")
        return self.prompts[name]

    def check_dimensions(self, dimensions: int | None) -> None:
        is_whole = isinstance(dimensions, int | np.integer)
        if dimensions is not None and not (is_whole and 1 <= dimensions <= self.width):
            raise ValueError(f"dimensions must be 1 to {self.width}, not {dimensions!r}")

    def shortened(self, vectors: np.ndarray, dimensions: int | None) -> np.ndarray:
        """Cuts the runner's vectors to `dimensions`, or else to the width that the folder sets."""
        vectors = vectors[:, : dimensions or self.width]
        if dimensions and self.normalizes:
            return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors

    def _run(
        self, texts: Iterable[str], name: str, prepare: Callable[[list[str]], list[Input]]
    ) -> Iterator[Chunk]:
        """Yields a chunk's results while the device runs the next, and a third is tokenized."""
        if isinstance(texts, str):
            raise TypeError(f"give a list of {name}s, not one string")
        characters = _CHUNK_CHARACTERS_PER_BATCH_TOKEN * self.runner.batch_tokens
        running = None
        for inputs in _one_ahead(prepare, _chunked(texts, name, characters)):
            earlier, running = running, (self.runner.launch(inputs), [x.is_cut for x in inputs])
            if earlier:
                yield Chunk(earlier[0](), earlier[1])
        if running:
            yield Chunk(running[0](), running[1])

    def _joined(self, chunks: Iterable[Chunk], width: int) -> np.ndarray:
        listed = [Chunk(np.empty((0, width), np.float32), []), *chunks]
        if any(any(chunk.is_cut) for chunk in listed):
            message = f"inputs longer than the model's limit of {self.max_tokens} tokens were cut"
            warnings.warn(message, stacklevel=3)
        return np.concatenate([chunk.vectors for chunk in listed])


def _chunked(texts: Iterable[str], name: str, characters: int) -> Iterator[list[str]]:
    chunk: list[str] = []
    size = 0
    for index, text in enumerate(texts):
        chunk.append(checked_text(text, f"{name} {index}"))
        if (size := size + len(text) + _CHARACTERS_PER_TEXT) >= characters:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _one_ahead[T, R](function: Callable[[T], R], items: Iterator[T]) -> Iterator[R]:
    """Maps the items. While the caller has one result, another thread works on the next."""
    if (first := next(items, None)) is None:
        return
    result = function(first)
    with ThreadPoolExecutor(1, "tokenize") as pool:
        for item in items:
            following = pool.submit(function, item)
            yield result
            result = following.result()
    yield result
