"""A checkpoint's tokenizer, with its special tokens and chat template."""

import dataclasses
import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from infer.text import chat_template
from infer.text.messages import Messages, map_text, normalized
from models.files.json_config import Settings

_CUT = "\ufdd0"  # A noncharacter, which Unicode reserves for a program's own use.


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    backend: tokenizers.Tokenizer
    eos_ids: frozenset[int] = frozenset()
    bos_id: int | None = None
    template: str | None = None
    template_tokens: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> "Tokenizer":
        path = folder / "tokenizer.json"
        try:
            backend = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
        except Exception as error:  # The library raises nothing more specific.
            raise ValueError(f"cannot read {path}: {error}") from None
        backend.no_padding()
        backend.no_truncation()

        model, generation, older, own = (
            Settings.read(folder / f"{name}.json", optional=True)
            for name in ("config", "generation_config", "special_tokens_map", "tokenizer_config")
        )
        names = _special_tokens(older) | _special_tokens(own)
        eos = [*_ids(model, "eos_token_id"), *_ids(generation, "eos_token_id")]
        if (named := backend.token_to_id(names.get("eos_token", ""))) is not None:
            eos.append(named)
        bos = [*_ids(generation, "bos_token_id"), *_ids(model, "bos_token_id"), None][0]
        return cls(backend, frozenset(eos), bos, _template(folder, own), names)

    @classmethod
    def of_characters(cls, characters: Iterable[str]) -> "Tokenizer":
        vocabulary = {character: i for i, character in enumerate(sorted(characters))}
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
        backend.decoder = tokenizers.decoders.Fuse()
        return cls(backend)

    def write(self, folder: Path) -> None:
        """Writes files that `read` and transformers both open."""
        self.backend.save(str(folder / "tokenizer.json"))
        own = {"tokenizer_class": "PreTrainedTokenizerFast", **self.template_tokens}
        for name, values in ("tokenizer_config", own), ("generation_config", self.special_ids):
            (folder / f"{name}.json").write_text(json.dumps(values, indent=2) + "\n")
        if self.template:
            (folder / "chat_template.jinja").write_text(self.template, "utf-8")

    @property
    def special_ids(self) -> dict[str, Any]:
        """As config.json names them."""
        return {"bos_token_id": self.bos_id, "eos_token_id": sorted(self.eos_ids) or None}

    @functools.cached_property
    def size(self) -> int:
        return max(self.backend.get_vocab().values()) + 1

    def encode(self, text: str, limit: int) -> list[int]:
        """Adds the tokens that the model expects around a text. An empty text becomes BOS."""
        self._check(text, limit)
        self.check_characters(text)
        ids = self.backend.encode(text).ids
        if not ids and not text and self.bos_id is not None:
            return [self.bos_id]
        if not ids:
            raise ValueError(f"the prompt {text[:40]!r} gives this model no token to start from")
        return ids

    def encode_chat(
        self, messages: Messages, limit: int, tools: Any = None, template_arguments: Any = None
    ) -> list[int]:
        """Applies the template. A special token's name inside a message stays plain text."""
        if self.template is None:
            raise ValueError("this model has no chat template; give it a plain prompt")
        variables = {**self.template_tokens, **chat_template.checked(template_arguments)}
        special = [t.content for t in self.backend.get_added_tokens_decoder().values() if t.special]

        def cut(text: str) -> str:
            self._check(text, limit)
            for name in special:
                text = text.replace(name, name[0] + _CUT + name[1:])
            return text

        variables["messages"] = map_text(cut, normalized(messages))
        if tools:
            variables["tools"] = map_text(cut, chat_template.checked_tools(self.template, tools))
        pieces = chat_template.render(self.template, variables).split(_CUT)
        return [i for p in pieces for i in self.backend.encode(p, add_special_tokens=False).ids]

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode(ids, skip_special_tokens=True)

    def check_embedded(self, largest_id: int, vocabulary: int) -> None:
        if largest_id >= vocabulary:
            token = self.backend.id_to_token(largest_id)
            raise ValueError(f"the model has no embedding for the token {token!r}")

    def check_characters(self, text: str) -> None:
        """A character model would silently drop a character that it has never seen."""
        if self._alphabet and (unknown := set(text) - self._alphabet):
            shown = ", ".join(f"{each!r} (U+{ord(each):04X})" for each in sorted(unknown)[:5])
            raise ValueError(f"this model reads single characters, and has never seen {shown}")

    @functools.cached_property
    def _alphabet(self) -> frozenset[str] | None:
        backend = self.backend
        reads_characters = self._longest_token == 1 and not (
            backend.pre_tokenizer or backend.normalizer
        )
        return frozenset(backend.get_vocab()) if reads_characters else None

    @functools.cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.backend.get_vocab()))

    def _check(self, text: str, limit: int) -> None:
        if not isinstance(text, str):
            raise TypeError(f"a prompt must be a string, not {type(text).__name__}")
        if len(text) > limit and len(text) > limit * self._longest_token:
            raise ValueError(f"{len(text)} characters cannot fit the context of {limit} tokens")
        text.encode()  # Names a lone surrogate, which is what undecodable input becomes.


def _ids(settings: Settings, key: str) -> list[int]:
    value = settings.values.get(key)
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(each) is int for each in ids):
        raise settings.error(f"{key} must be an id or a list of ids, not {value!r}")
    return ids


def _special_tokens(settings: Settings) -> dict[str, str]:
    """Such as `eos_token`, each saved as a string or as an object with its content."""
    tokens = {key: value for key, value in settings.values.items() if key.endswith("_token")}
    texts = {k: v.get("content") if isinstance(v, dict) else v for k, v in tokens.items()}
    return {key: text for key, text in texts.items() if isinstance(text, str)}


def _template(folder: Path, settings: Settings) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return path.read_text("utf-8-sig")
    template = settings.values.get("chat_template")
    if isinstance(template, list):
        named = [Settings(each, settings.source) for each in template if isinstance(each, dict)]
        return {s.get("name", str): s.get("template", str) for s in named}.get("default")
    return settings.get("chat_template", str, "") or None
