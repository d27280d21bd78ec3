"""Checks what callers ask for, and makes the request states that the loop then fills."""

import collections
import concurrent.futures
import dataclasses
import functools
import numbers
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from infer.chat.encoder import ChatEncoder
from infer.chat.picture_parts import picture_parts
from infer.chat.pictures import PictureReader
from infer.chat.prompt import ChatPrompt
from infer.chat.tools import Toolbox
from infer.engine.device.sampling import sequence_key
from infer.engine.limits import Limits
from infer.engine.options import CHAT_OPTIONS, Options, Request, given
from infer.engine.request_state import RequestState
from infer.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from infer.engine.grammar import Grammars

_LONGEST_SLIDING = 2**24  # Tokens in a prompt.
_PICTURE_THREADS = 8


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def _has_pictures(request: Any) -> bool:
    prompt = request.prompt if isinstance(request, Request) else request
    return is_chat(prompt) and any(picture_parts(prompt))


def as_batch(prompts: Any) -> list[Any]:
    """Returns a list of prompts. One prompt, as text, ids or a `Request`, is a batch of one."""
    if isinstance(prompts, str | Request | ChatPrompt) or not isinstance(prompts, Iterable):
        return [prompts]
    batch = prompts.tolist() if hasattr(prompts, "tolist") else list(prompts)
    return [batch] if batch and isinstance(batch[0], numbers.Integral) else batch


@dataclasses.dataclass(frozen=True)
class Intake:
    tokenizer: Tokenizer
    vocabulary: int
    limits: Limits
    cache_is_chosen: bool  # A user who chose its size wants to hear that a request cannot fit.
    pictures: PictureReader | str  # Or the reason that it takes none.

    @property
    def context(self) -> int:
        return self.limits.context

    def call(self, options: Mapping[str, Any], streams: bool = False) -> "Call":
        return Call(self, given(options), streams)

    @functools.cached_property
    def chats(self) -> ChatEncoder:
        return ChatEncoder(self.tokenizer, self.pictures)

    def grammars(self, for_chats: bool) -> "Grammars":
        """Returns the grammars' compiler. A chat's answer may show tags that other texts hide."""
        is_apart = for_chats and self.chats.tokenizer is not self.tokenizer
        return self._chat_grammars if is_apart else self._grammars

    def encode(self, prompt: Any, limit: int) -> list[int]:
        """Returns the checked ids of a text, of ids or of a rendered chat."""
        if isinstance(prompt, ChatPrompt):
            ids = prompt.ids
        elif isinstance(prompt, str):
            ids = self.tokenizer.encode(prompt, limit)
        else:
            return self._checked_ids(prompt)
        self.tokenizer.check_embedded(max(ids, default=0), self.vocabulary)
        return ids

    def room(self, length: int, options: Options) -> int:
        """Returns how many new tokens fit after a prompt of this length."""
        only_scored = options.prompt_logprobs and options.max_new_tokens == 0
        slides = options.slide and not (options.prompt_logprobs and length > self.context)
        if not length or (length >= self.context + only_scored and not slides):
            raise ValueError(
                f"the prompt has {length} tokens, but a context of {self.context} "
                f"takes 1 to {self.context - 1}"
            )
        room = 2**31 - 2 - length if slides else self.context - length
        # The last new token is never fed to the model, so it takes no place in the cache.
        needed = min(length + max(min(room, options.max_new_tokens), 1) - 1, self.context)
        if needed <= self.limits.longest:
            return room
        longest = int(self.limits.longest)
        if self.cache_is_chosen or length > longest or slides:
            raise ValueError(
                f"a prompt of {length} tokens with {options.max_new_tokens} new ones needs a cache "
                f"of {self.limits.cache_for(needed)} tokens, but it holds {longest}: "
                "raise cache_tokens"
            )
        return longest + 1 - length

    def check(self, options: Options) -> None:
        """Checks the options, and that the model can draw the ids that they name."""
        options.check()
        drawn = min(self.vocabulary, self.tokenizer.size)
        for name, ids in ("logit_bias", options.biases), ("stop_token_ids", options.stop_token_ids):
            if (largest := max(ids, default=0)) >= drawn:
                raise ValueError(f"{name} has the id {largest}, but the ids end at {drawn - 1}")

    @functools.cached_property
    def _grammars(self) -> "Grammars":
        return self._grammars_for(self.tokenizer)

    @functools.cached_property
    def _chat_grammars(self) -> "Grammars":
        return self._grammars_for(self.chats.tokenizer)

    def _grammars_for(self, tokenizer: Tokenizer) -> "Grammars":
        from infer.engine.grammar import Grammars  # Loaded only if some output is constrained.

        return Grammars(tokenizer, min(self.vocabulary, tokenizer.size))

    def _checked_ids(self, prompt: Any) -> list[int]:
        if is_chat(prompt):
            raise TypeError("a prompt must be a string or token ids; messages go to chat")
        ids = np.asarray(prompt if hasattr(prompt, "__len__") else [None])
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise TypeError(f"a prompt must be a string or a list of token ids, not {prompt!r:.60}")
        if (outside := ids[(ids < 0) | (ids >= self.vocabulary)]).size:
            raise ValueError(
                f"the prompt has the id {outside[0]}, but the ids are 0 to {self.vocabulary - 1}"
            )
        return ids.tolist()


class Call:
    """The requests of one call, which share its options and count the repeats of their prompts."""

    def __init__(self, intake: Intake, options: dict[str, Any], streams: bool) -> None:
        self._intake = intake
        self._options = options
        self._streams = streams
        self._repeats = collections.Counter[tuple[int, ...]]()
        Options(**{k: v for k, v in options.items() if k not in CHAT_OPTIONS}).check()

    def states(
        self, requests: Iterable[Any], chats: bool | None, grammar: str = ""
    ) -> Iterator[list[RequestState]]:
        """Yields for each request a state for each of its `n` completions.

        With None for `chats`, each prompt's form says whether it is one. A Lark `grammar` replaces
        that of the options, or of a chat's tools. Threads decode a list's pictures ahead.
        """
        pool = concurrent.futures.ThreadPoolExecutor(_PICTURE_THREADS)
        try:
            listed = enumerate(requests if isinstance(requests, Sequence) else ())
            ahead = {i: pool.submit(self._read, x, chats) for i, x in listed if _has_pictures(x)}
            for i, request in enumerate(requests):
                read = ahead.pop(i).result() if i in ahead else self._read(request, chats)
                yield self._states(*read, grammar)
        finally:
            pool.shutdown(cancel_futures=True)

    def _read(self, request: Any, chat: bool | None) -> tuple[Request, Options, list[int], Any]:
        """Returns the request, its options, its ids, and its `ChatPrompt` if it is a chat."""
        intake = self._intake
        request = request if isinstance(request, Request) else Request(request)
        chat = is_chat(request.prompt) if chat is None else chat
        values = self._options | request.options
        template = {name: values.pop(name) for name in CHAT_OPTIONS if name in values}
        if template and not chat:
            raise TypeError(f"{next(iter(template))} is an option of chats, not of plain prompts")
        options = Options(**values)
        intake.check(options)
        limit = _LONGEST_SLIDING if options.slide else intake.context
        prompt = intake.chats.prompt(request.prompt, limit, **template) if chat else request.prompt
        rendered = prompt if isinstance(prompt, ChatPrompt) else None
        return request, options, intake.encode(prompt, limit), rendered

    def _states(
        self,
        request: Request,
        options: Options,
        ids: list[int],
        rendered: ChatPrompt | None,
        grammar: str,
    ) -> list[RequestState]:
        intake = self._intake
        room = intake.room(len(ids), options)
        views = rendered.views if rendered else ()
        if views and options.slide:
            raise ValueError("slide cannot move a chat that has pictures")
        content = ids + [zlib.crc32(view.key) for view in views]
        first = 0
        if "seed" not in request.options:
            first = self._repeats[tuple(content)]
            self._repeats[tuple(content)] += options.n
        if not grammar and options.rule:
            grammar = f"start: {options.rule}"
            rendered = rendered and rendered.expecting(thinking="none", tools=Toolbox())
        grammar = grammar or (rendered.grammar if rendered else "")
        tokenizer = rendered.tokenizer if rendered else intake.tokenizer

        def state(repeat: int) -> RequestState:
            key = sequence_key(options.seed, content, repeat)
            constraint = intake.grammars(bool(rendered)).start(grammar) if grammar else None
            streams = self._streams
            return RequestState(tokenizer, ids, options, key, room, streams, constraint, rendered)

        return [state(first + i) for i in range(options.n)]
