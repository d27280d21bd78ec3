"""`Engine` and `Stream`: generation from text to text."""

import contextlib
import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, Unpack, overload

import jax
from jax.experimental.compilation_cache import compilation_cache
from jax.typing import DTypeLike

import pallas_kernels as pk
from infer.chat.messages import Messages
from infer.chat.pictures import PictureReader
from infer.chat.prompt import ChatPrompt
from infer.engine.device.capacity import check_cache_tokens
from infer.engine.device.compiler import Progress
from infer.engine.intake import Intake, as_batch
from infer.engine.loop import Loop
from infer.engine.options import ChatOptions, Options, Request, RequestOptions, SingleOptions, given
from infer.engine.request_state import Completion, RequestState
from infer.engine.speculation import setup
from infer.engine.statistics import Statistics
from infer.text.tokenizer import Tokenizer
from models.files import hub
from models.loading import base_of, load_with_folders
from models.parallel.split import mesh_of, split
from models.text.base import LanguageModel
from models.towers.read import Vision, read_vision

type Prompt = str | Sequence[int] | Request
type Chat = Messages | Request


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

    def __init__(self, loop: Loop, state: RequestState) -> None:
        self._loop = loop
        self._state = state
        weakref.finalize(self, loop.cancel, [state])
        loop.submit([state])

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> str:
        state = self._state
        self._loop.run_until(lambda: state.pieces or state.completion)
        if not state.pieces:
            state.result()  # It raises if the request failed.
            raise StopIteration
        return state.pieces.popleft()

    @property
    def completion(self) -> Completion:
        """The whole result. Reading it generates whatever has not been read yet."""
        result = _completion(self._loop, self._state)
        self._state.pieces.clear()
        return result

    def cancel(self) -> None:
        """Ends the text where it is, from any thread. Its pages are free by the next step."""
        self._loop.cancel([self._state])


class Engine:
    """A model with its tokenizer, which serves many requests at once. Make one with `Engine.load`.

    Any thread may call any method, and all their requests share each step. Each method takes the
    options of `docs/inference.md` by keyword, such as `max_new_tokens=256`, `temperature=0`
    (greedy), `top_p`, `seed`, `stop`, `n`, `logprobs` and `json_schema`.

    `generate`, `chat` and the two streams wait for their results. A server instead calls `prepare`
    and `submit` for each request, and `run_until` on one thread.

    Its memory is freed when it and its streams are dropped, by `close`, or at the end of `with`.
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
        vision: Vision | str = "only an engine from Engine.load reads pictures",
    ) -> None:
        """`vision` is the model's tower, or says why it takes no pictures."""
        model = split(model, mesh_of(tensor_parallel))
        drawn = min(model.vocabulary, tokenizer.size)
        runner, speculator = setup.runner_and_speculator(
            model,
            drawn,
            cache_tokens,
            progress,
            speculate,
            None if isinstance(vision, str) else vision,
        )
        self._loop = Loop(runner, speculator)
        pictures = vision if isinstance(vision, str) else PictureReader(vision.design, tokenizer)
        is_chosen = cache_tokens is not None
        self._intake = Intake(tokenizer, model.vocabulary, runner.limits, is_chosen, pictures)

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
        pictures: bool = True,
        progress: Progress = contextlib.nullcontext,
    ) -> "Engine":
        """Opens a checkpoint as `models.load` does, and turns on JAX's compilation cache.

        Args:
          cache_tokens: the size of the KV cache, for all requests together. By default it follows
            the GPU's free memory, and takes up to 1 GiB on a CPU.
          speculate: what drafts tokens: "ngram" for each request's own text, "mtp" for the
            checkpoint's drafting head, or a smaller model with the same vocabulary. The output
            stays the same.
          tensor_parallel: how many of this host's devices share the model and the cache.
          pictures: with False, a vision tower stays unloaded, and its memory goes to the cache.
          progress: `with progress(label):` surrounds each compilation.
        """
        check_cache_tokens(cache_tokens)
        keep_compiled_programs()
        model, folders = load_with_folders(
            source, dtype, quantize, adapter, mesh_of(tensor_parallel), setup.is_mtp(speculate)
        )
        tokenizer = Tokenizer.read(*folders)
        drafter = setup.opened(speculate, dtype, tokenizer)
        vision: Vision | str = "this model was loaded without pictures"
        if pictures:
            try:
                vision = read_vision(base_of(source), model.dtype)
            except (OSError, ValueError) as error:  # Text does not depend on the tower.
                reason = re.sub(r"[^\s']*/", "", str(error))  # A server's clients will read it.
                vision = f"this model reads no pictures: {reason}"
        options: dict[str, Any] = {"cache_tokens": cache_tokens, "speculate": drafter}
        return cls(model, tokenizer, progress, vision=vision, **options)

    def close(self) -> None:
        """Cancels all requests, and frees the weights and the cache. No request can follow."""
        self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def tokenizer(self) -> Tokenizer:
        return self._intake.tokenizer

    @property
    def context(self) -> int:
        """The most tokens of a prompt and its continuation together."""
        return self._intake.context

    @property
    def longest_sequence(self) -> int:
        """The most tokens that both the context and the cache allow one request."""
        return int(min(self.context, self._intake.limits.longest + 1))

    @property
    def reads_pictures(self) -> bool:
        return not isinstance(self._intake.pictures, str)

    @property
    def warning(self) -> str | None:
        """A line to show the user if this model will be slow on this device."""
        return self._loop.runner.warning

    def generate(
        self, prompts: Prompt | Sequence[Prompt], **options: Unpack[RequestOptions]
    ) -> list[Completion]:
        """Continues each prompt as if it were alone. No chat template is applied.

        A prompt is text, token ids or a `Request`. With `n`, a prompt's completions are adjacent.
        """
        return self._complete(as_batch(prompts), False, options)

    def stream(self, prompt: Prompt, **options: Unpack[SingleOptions]) -> Stream:
        """Continues one prompt, piece by piece."""
        return self._stream(prompt, False, options)

    @overload
    def chat(self, messages: Messages, **options: Unpack[SingleOptions]) -> Completion: ...

    @overload
    def chat(
        self, messages: Sequence[Chat], **options: Unpack[RequestOptions]
    ) -> list[Completion]: ...

    @overload
    def chat(
        self, messages: Chat, **options: Unpack[RequestOptions]
    ) -> Completion | list[Completion]: ...

    def chat(
        self, messages: Chat | Sequence[Chat], **options: Any
    ) -> Completion | list[Completion]:
        """Answers a list of `{"role": ..., "content": ...}` through the model's chat template.

        A content may list text and `{"type": "image", "image": ...}`, with a Pillow image, a
        `pathlib.Path` or a `data:` URL.

        It also takes `tools`, `template_arguments` and `continue_final_message`. A completion's
        `message` has its thinking and its calls apart, and can be appended to the chat. A list of
        chats, or an `n` above 1, gives a list of completions.
        """
        first = messages[0] if isinstance(messages, list | tuple) and messages else None
        is_batch = isinstance(first, list | tuple | Request)
        results = self._complete(as_batch(messages) if is_batch else [messages], True, options)
        return results if is_batch or len(results) > 1 else results[0]

    def stream_chat(self, messages: Chat, **options: Unpack[SingleOptions]) -> Stream:
        """Answers one chat, piece by piece."""
        return self._stream(messages, True, options)

    def warm_up(self, grammars: bool = False, pictures: bool = False) -> None:
        """Compiles every program now, so that no later request waits for one.

        With `grammars` it also builds the tables of tokens that the first JSON schema would. The
        programs for pictures are left for the first that needs them, unless `pictures` is true.
        """
        self._loop.warm_up(pictures)
        if grammars:
            for for_chats in False, True:
                self._intake.grammars(for_chats)

    def update_weights(self, model: LanguageModel) -> None:
        """Takes the weights of a model of the same shapes and dtypes, with no compilation.

        On one device the arrays are shared, not copied. Nothing that the old weights computed is
        reused.
        """
        self._loop.check_open()
        self._loop.set_weights(self._loop.runner.checked_weights(model))

    def explain(self, prompt_length: int) -> dict[str, list[pk.Choice]]:
        """Returns the ops that would read such a prompt and decode after it, by their program."""
        self._loop.check_open()
        return self._loop.runner.explain(prompt_length)

    def statistics(self) -> Statistics:
        """Returns the present load, and the counts of drafted tokens."""
        return Statistics.of(self._loop.roster)

    def tokenize(
        self,
        prompt: str | Messages,
        add_special_tokens: bool = True,
        **options: Unpack[ChatOptions],
    ) -> list[int]:
        """Returns the ids that `generate` would give a text, or `chat` a list of messages.

        It counts up to twice the context, or 65,536 tokens. Without `add_special_tokens`, a text
        gets no BOS.
        """
        limit = max(2 * self.context, 2**16)
        if not isinstance(prompt, str):
            return self._intake.chats.prompt(prompt, limit, **options).ids
        if options:
            raise TypeError(f"{next(iter(options))} is an option of chats, not of plain prompts")
        return self.tokenizer.encode(prompt, limit, add_special_tokens)

    def detokenize(self, ids: Sequence[int]) -> str:
        """Returns the text of token ids, with the names of any special tokens."""
        return self.tokenizer.backend.decode(self.encode(ids), skip_special_tokens=False)

    def render_chat(self, messages: Messages, **options: Unpack[ChatOptions]) -> str:
        """Returns the text of the prompt that `chat` would give the model."""
        return self.tokenizer.unescaped(self._intake.chats.render(messages, **options))

    def encode(self, prompt: str | Sequence[int]) -> list[int]:
        """Returns a prompt's checked ids, for `prepare`."""
        return self._intake.encode(prompt, self.context)

    def encode_chat(self, messages: Messages, **options: Unpack[ChatOptions]) -> ChatPrompt:
        """Returns a chat's prompt for `prepare`. It also reads the answer, as that arrives."""
        return self._intake.chats.prompt(messages, self.context, **options)

    def check_options(self, **options: Any) -> None:
        """Raises the error that these options would give. It starts with the option's name."""
        self._intake.check(Options(**given(options)))

    def check_grammar(self, grammar: str, for_chats: bool = False) -> None:
        """Compiles a grammar in llguidance's Lark syntax, or raises a ValueError."""
        self._intake.grammars(for_chats).check(grammar)

    def prepare(
        self,
        prompts: Iterable[Prompt | Messages | ChatPrompt],
        *,
        stream: bool = False,
        grammar: str = "",
        **options: Unpack[RequestOptions],
    ) -> Iterator[list[RequestState]]:
        """Checks and tokenizes each prompt or chat in turn, and yields its `n` request states.

        Nothing runs until they are submitted. With `stream`, their text arrives piece by piece. A
        `grammar` in llguidance's Lark syntax constrains it, in place of `json_schema`.
        """
        return self._intake.call(options, stream).states(prompts, None, grammar)

    def submit(self, states: Iterable[RequestState]) -> None:
        """Queues prepared requests. They advance whenever any thread waits for the engine."""
        self._loop.submit(list(states))

    def cancel(self, states: Iterable[RequestState]) -> None:
        """Ends these requests before the next step."""
        self._loop.cancel(states)

    def run_until(self, done: Callable[[], object]) -> None:
        """Runs steps for all requests, or lets another thread do so, until `done()` is true."""
        self._loop.run_until(done)

    @property
    def is_idle(self) -> bool:
        """Whether `run_until` has nothing to do."""
        return self._loop.is_idle

    def on_progress(self, callback: Callable[[RequestState], object]) -> None:
        """Has the driving thread call this whenever a request gets tokens or ends."""
        self._loop.roster.on_progress = callback

    def completions(self, states: Sequence[RequestState]) -> Iterator[Completion]:
        """Submits prepared requests, and yields their results in order.

        Closing the iterator cancels those that have not finished.
        """
        try:
            self.submit(states)
            for state in states:
                yield _completion(self._loop, state)
        finally:
            self.cancel(states)

    def _complete(
        self, requests: list[Any], chat: bool, options: Mapping[str, Any]
    ) -> list[Completion]:
        prepared = self._intake.call(options).states(requests, chat)
        return list(self.completions([state for states in prepared for state in states]))

    def _stream(self, request: Prompt | Chat, chat: bool, options: Mapping[str, Any]) -> Stream:
        [[state, *others]] = self._intake.call(options, streams=True).states([request], chat)
        if others:
            raise ValueError("a stream has one completion, so n must be 1")
        return Stream(self._loop, state)


def _completion(loop: Loop, state: RequestState) -> Completion:
    loop.run_until(lambda: state.completion)
    return state.result()
