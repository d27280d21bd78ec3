"""Turns a record into tokens, and marks those that are trained.

Each answer is trained after exactly the tokens that inference would give the model for it. A
conversation is one sequence for as long as each prompt continues the last answer. Where the
template rewrites earlier turns, as Qwen3's drops their thinking, a new sequence starts.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from infer.chat.encoder import TEXT_ONLY, ChatEncoder
from infer.chat.pictures import PictureReader, View, inserted
from infer.chat.targets import prompt_and_answer
from infer.data.records import Chat, Plain
from infer.text.tokenizer import Tokenizer

# A model with no template gets this one, which is saved with it.
PLAIN_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}"
    "{{ eos_token if m.role == 'assistant' }}{{ '\\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)
_IS_TRAINED = "is trained"
_ANCHOR = "\0"  # No token joins it to what follows.


class Example(NamedTuple):
    ids: list[int]
    trained: list[bool]
    views: tuple[View, ...] = ()  # Of its pictures, in order.


class _Turn(NamedTuple):
    prompt: list[int]
    answer: list[int]
    views: tuple[View, ...] = ()


@dataclasses.dataclass
class Renderer:
    tokenizer: Tokenizer
    template_arguments: Mapping[str, Any]
    longest: int  # Tokens in a sequence, the last of which is only a label.
    pictures: PictureReader | str = TEXT_ONLY  # Or the reason that none are read.
    # Tokens that end a turn, and are not yet EOS.
    turn_ends: set[int] = dataclasses.field(default_factory=set)

    def sequences(self, record: Chat | Plain) -> tuple[list[Example], bool]:
        """Returns the sequences that have a trained token, and whether any such was cut off."""
        if isinstance(record, Plain) and not record.prompt:
            return list(self._pieces(record.completion)), False
        turns = self._turns(record) if isinstance(record, Chat) else [self._completed(record)]
        found: list[Example] = []
        is_cut = False
        for prompt, answer, views in turns:
            is_cut |= len(prompt) + len(answer) > self.longest
            if not (answer := answer[: max(self.longest - len(prompt), 0)]):
                continue
            last = found[-1] if found else None
            continues = last and _starts_with(prompt, last.ids) and _starts_with(views, last.views)
            marks = found.pop().trained if continues else []
            marks += [False] * (len(prompt) - len(marks)) + [True] * len(answer)
            found.append(Example(prompt + answer, marks, views))
        return found, is_cut

    def _pieces(self, text: str) -> Iterator[Example]:
        """Yields a text as sequences.

        A long one loses nothing, since it goes on in further ones.
        """
        ids = self.tokenizer.opening + self._encoded(self.tokenizer.escaped(text)) + self._eos
        for start in range(0, len(ids) - 1, self.longest - 1):
            piece = ids[start : start + self.longest]
            yield Example(piece, [False] + [True] * (len(piece) - 1))

    def _completed(self, record: Plain) -> _Turn:
        prompt, answer = map(self.tokenizer.escaped, (record.prompt, record.completion))
        prompt_ids, answer_ids = self._split(prompt, answer)
        return _Turn(self.tokenizer.opening + prompt_ids, answer_ids + self._eos)

    def _turns(self, chat: Chat) -> Iterator[_Turn]:
        """Yields the prompt of each trained answer, and that answer up to its end of turn.

        It ends once the prompts fill a sequence. Only a user's turn can make them shorter again,
        since a template may then drop the thinking before it.
        """
        arguments = {**self.template_arguments, **chat.template_arguments}
        pictures = self._chats.reader.read(chat.pictures, math.inf) if chat.pictures else []
        messages = list(chat.messages)
        for index in chat.trained:  # The mark stays on each turn into which a message is split.
            messages[index] = messages[index] | {_IS_TRAINED: True}
        turns = self._chats.turns(messages)
        trained = [index for index, turn in enumerate(turns) if turn.pop(_IS_TRAINED, False)]
        is_full = False
        for last, index in itertools.pairwise([0, *trained]):
            follows_user = any(each["role"] == "user" for each in turns[last:index])
            if is_full and not follows_user:
                continue
            prompt, answer = prompt_and_answer(
                self._chats, turns[: index + 1], chat.tools, arguments
            )
            if inserted(answer, pictures)[1]:
                raise ValueError("an answer has a picture, which the model cannot write")
            prompt, views = inserted(prompt, pictures)
            prompt_ids, answer_ids = self._split(prompt, answer)
            if views:
                prompt_ids, views = self._chats.reader.placed(prompt_ids, views)
            yield _Turn(prompt_ids, self._ended(answer_ids), views)
            if (is_full := len(prompt_ids) >= self.longest) and follows_user:
                return

    @functools.cached_property
    def _chats(self) -> ChatEncoder:
        return ChatEncoder(self.tokenizer, self.pictures)

    def _split(self, prompt: str, answer: str) -> tuple[list[int], list[int]]:
        """Returns the ids of both.

        Inference tokenizes a prompt alone, so no token may span the two.
        """
        prompt_ids, whole = self.tokenizer.encode_rendered([prompt, prompt + answer])
        if _starts_with(whole, prompt_ids):
            return prompt_ids, whole[len(prompt_ids) :]
        # Alone, the answer could get the leading space of a text's start.
        return prompt_ids, self._encoded(_ANCHOR + answer)[len(self._encoded(_ANCHOR)) :]

    def _ended(self, answer: list[int]) -> list[int]:
        """Ends an answer at the token that stops generation, which a base model may not know."""
        tokenizer = self.tokenizer
        if stops := [i for i, token in enumerate(answer) if token in tokenizer.eos_ids]:
            return answer[: stops[0] + 1]
        specials = [i for i, token in enumerate(answer) if token in tokenizer.special_tokens]
        if specials and not tokenizer.decode(answer[specials[-1] :]).strip():
            self.turn_ends.add(answer[specials[-1]])
            return answer[: specials[-1] + 1]
        return answer + self._eos

    def _encoded(self, text: str) -> list[int]:
        return self.tokenizer.encode_rendered([text])[0]

    @property
    def _eos(self) -> list[int]:
        return sorted(self.tokenizer.eos_ids)[:1]


def _starts_with[T](items: Sequence[T], start: Sequence[T]) -> bool:
    return items[: len(start)] == start
