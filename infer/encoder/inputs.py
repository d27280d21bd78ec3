"""Turns texts and pairs into an encoder's tokens, and cuts them as sentence-transformers does."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import tokenizers
from tokenizers import normalizers

from infer.chat import template
from infer.text.tokenizer import Tokenizer
from models.encoder.folder import EncoderFolder
from models.encoder.model import EncoderModel

# Tokenizing takes 200 times a text's size in memory, so of a long text only a part is read. It
# first has this many characters for each token of the limit, and grows until it has enough tokens.
_CHARACTERS_PER_TOKEN = 16
_SPARE_TOKENS = 256  # Tokens this near a part's end may differ from those of the whole text.


class Input(NamedTuple):
    """One text, or one pair, as the model takes it."""

    ids: list[int]
    is_cut: bool = False
    unpooled: int = 0  # This many first tokens are a prompt, which pooling leaves out.
    second: int | None = None  # The first token of type 1, if there is one.


class Frame(NamedTuple):
    """The special tokens around a text, or around and between the two of a pair."""

    opening: list[int]
    between: list[int]
    closing: list[int]
    typed: int | None  # The type is 1 from this many tokens after the first text, or else never.

    @classmethod
    def of(cls, backend: tokenizers.Tokenizer, is_pair: bool) -> "Frame":
        probe = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}))
        probe.post_processor = backend.post_processor
        encoding = probe.encode("a", "a" if is_pair else None)
        texts = [i for i, is_special in enumerate(encoding.special_tokens_mask) if not is_special]
        first, last = texts[0], texts[-1]
        ids = encoding.ids
        typed = encoding.type_ids.index(1) - first - 1 if 1 in encoding.type_ids else None
        return cls(ids[:first], ids[first + 1 : last], ids[last + 1 :], typed)

    @property
    def size(self) -> int:
        return len(self.opening) + len(self.between) + len(self.closing)


@dataclasses.dataclass(frozen=True)
class InputMaker:
    tokenizer: Tokenizer
    frame: Frame
    limit: int  # The most tokens in an input, with its frame.
    vocabulary: int
    keeps_end: bool = False  # Whether a text that is too long loses its start.
    pools_prompt: bool = True
    chat_template: str | None = None  # If it is set, a text goes through it as a user's message.

    @classmethod
    def read(cls, folder: EncoderFolder, model: EncoderModel, limit: int | None) -> "InputMaker":
        tokenizer = Tokenizer.read(folder.folder)
        files = tokenizer.files
        assert files
        backend = tokenizer.backend
        if folder.options.get("do_lower_case", bool, False):
            steps = filter(None, (normalizers.Lowercase(), backend.normalizer))
            backend.normalizer = normalizers.Sequence(list(steps))
        frame = Frame.of(backend, folder.reranks)
        if not files.gives_token_types(folder.config.get("model_type", str)):
            frame = frame._replace(typed=None)
        chat_template = tokenizer.template if folder.takes_messages else None
        if chat_template and folder.reranks:
            raise ValueError(f"{folder.folder}: a reranker with a chat template is not supported")
        config = model.transformer.config
        if limit is None:
            usual = min(files.settings.positive("model_max_length", float, 1e30), config.context)
            limit = min(folder.options.positive("max_seq_length", int, int(usual)), config.context)
        if type(limit) is not int or not frame.size < limit <= config.context:
            raise ValueError(
                f"max_tokens must be {frame.size + 1} to {config.context}, not {limit!r}"
            )
        keeps_end = files.settings.choice(
            "truncation_side", {"left": True, "right": False}, "right"
        )
        pools_prompt = model.pooling.includes_prompt
        return cls(
            tokenizer, frame, limit, config.vocabulary, keeps_end, pools_prompt, chat_template
        )

    def limited(self, limit: int) -> "InputMaker":
        """Returns one that cuts at fewer tokens."""
        if not self.frame.size < limit <= self.limit:
            raise ValueError(f"it must be {self.frame.size + 1} to {self.limit}, not {limit}")
        return dataclasses.replace(self, limit=limit)

    def texts(self, texts: Sequence[str], prompt: str) -> list[Input]:
        if self.chat_template:
            return self._messages(texts, prompt)
        unpooled = 0
        if prompt and not self.pools_prompt:
            unpooled = len(self.frame.opening) + len(self._ids([prompt])[0])
        return [self._framed(ids, unpooled) for ids in self._ids([prompt + x for x in texts])]

    def pairs(self, query: str, documents: Sequence[str]) -> list[Input]:
        """Pairs the query with each document. The longer of the two is cut first."""
        opening, between, closing, typed = self.frame
        room = self.limit - self.frame.size
        first, *others = self._ids([query, *documents])
        inputs = []
        for second in others:
            shorter = min(len(first), len(second), room // 2)
            size = shorter if len(first) <= len(second) else room - shorter
            start = opening + self._cut(first, size)
            ids = start + between + self._cut(second, room - min(size, len(first))) + closing
            is_cut = len(first) + len(second) > room
            inputs.append(Input(ids, is_cut, 0, None if typed is None else len(start) + typed))
        return inputs

    def given(self, ids: list[int]) -> Input:
        """Checks ids that a client has made. They must have the model's own special tokens."""
        opening, _, closing, _ = self.frame
        own = ids[len(opening) : len(ids) - len(closing)]
        if not ids or min(ids) < 0 or max(ids) >= self.vocabulary:
            problem = f"must be one or more of 0 to {self.vocabulary - 1}"
        elif self.chat_template:
            return self._with_template_end(ids, self._template_end(""))
        elif opening + own + closing != ids:
            problem = f"must start with {opening} and end with {closing}"
        else:
            return self._framed(own)
        raise ValueError(
            f"token ids {problem}, as those of this model's tokenizer do. LangChain sends another "
            "tokenizer's unless it has check_embedding_ctx_length=False"
        )

    def _framed(self, ids: list[int], unpooled: int = 0) -> Input:
        room = self.limit - self.frame.size
        whole = self.frame.opening + self._cut(ids, room) + self.frame.closing
        return Input(whole, len(ids) > room, unpooled)

    def _cut(self, ids: list[int], size: int) -> list[int]:
        if len(ids) <= size:
            return ids
        return ids[len(ids) - size :] if self.keeps_end else ids[:size]

    def _messages(self, texts: Sequence[str], prompt: str) -> list[Input]:
        end = self._template_end(prompt)
        rendered = [self._rendered(text, prompt) for text in texts]
        return [self._with_template_end(ids, end) for ids in self._ids(rendered)]

    def _with_template_end(self, ids: list[int], end: list[int]) -> Input:
        """Cuts a rendered text, and keeps the template's last tokens, which pooling reads."""
        if len(ids) <= self.limit:
            return Input(ids)
        kept = self._cut(ids, self.limit)
        return Input((kept[: max(self.limit - len(end), 0)] + end)[-self.limit :], True)

    def _template_end(self, prompt: str) -> list[int]:
        """Returns the ids that follow every text."""
        one, other = self._ids([self._rendered(text, prompt) for text in ("a", "b c")])
        pairs = enumerate(zip(reversed(one), reversed(other), strict=False))
        return one[len(one) - next((i for i, (a, b) in pairs if a != b), 0) :]

    def _rendered(self, text: str, prompt: str) -> str:
        assert self.chat_template
        system = [{"role": "system", "content": prompt}] if prompt else []
        variables = {"messages": [*system, {"role": "user", "content": text}]}
        options = {**self.tokenizer.template_tokens, "add_generation_prompt": False}
        return template.render(self.chat_template, options | variables)

    def _ids(self, texts: list[str]) -> list[list[int]]:
        """Returns each text's ids without a frame, or more than the limit of them."""
        results: list[list[int]] = [[]] * len(texts)
        unfinished = list(range(len(texts)))
        enough = self.limit + _SPARE_TOKENS
        size = _CHARACTERS_PER_TOKEN * enough
        while unfinished:
            parts = [texts[i][-size:] if self.keeps_end else texts[i][:size] for i in unfinished]
            encodings = self.tokenizer.backend.encode_batch_fast(parts, add_special_tokens=False)
            for i, encoding in zip(unfinished, encodings, strict=True):
                results[i] = encoding.ids
            unfinished = [
                i for i in unfinished if len(texts[i]) > size and len(results[i]) < enough
            ]
            size *= 4
        if self.tokenizer.size > self.vocabulary:
            largest = max((max(ids, default=0) for ids in results), default=0)
            self.tokenizer.check_embedded(largest, self.vocabulary)
        return results


def checked_text(text: object, name: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:  # Undecodable input becomes a lone surrogate.
        raise ValueError(f"{name} is not valid Unicode: {error}") from None
    return text
