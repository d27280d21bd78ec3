"""A checkpoint's tokenizer, with its special tokens and chat template."""

import dataclasses
import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from infer.text.escaping import Escaper
from infer.text.token_bytes import token_bytes
from infer.text.tokenizer_files import TokenizerFiles
from models.files import hub
from models.files.hub import TOOLS_TEMPLATE
from models.files.json_config import Settings

# A text with more bytes than this for each token of the context is first counted piece by piece,
# since tokenizing it whole takes 200 times its size in memory.
_USUAL_BYTES_PER_TOKEN = 6
_PIECE = 2**15  # Characters.
_TOKENS_PER_CUT = 64  # The most by which cutting a text is taken to add to its tokens.
_KEPT_SETTINGS = "model_max_length", "padding_side", "truncation_side"


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    backend: tokenizers.Tokenizer
    eos_ids: frozenset[int] = frozenset()
    bos_id: int | None = None
    template: str | None = None
    template_tokens: Mapping[str, str] = dataclasses.field(default_factory=dict)
    tools_template: str | None = None  # The template for chats with tools, if they have their own.
    files: TokenizerFiles | None = dataclasses.field(default=None, compare=False)
    shown: frozenset[int] = frozenset()  # Special tokens that `decode` keeps.
    # The checkpoint's generation_config.json, which has its sampling defaults.
    generation: Settings = dataclasses.field(default=Settings({}, ""), compare=False)

    @classmethod
    def read(cls, *folders: Path) -> "Tokenizer":
        """Reads a model's folder, perhaps after that of an adapter, whose own files then win."""

        def folder_with(name: str) -> Path:
            return next((folder for folder in folders if (folder / name).exists()), folders[-1])

        files = TokenizerFiles.open(folder_with("tokenizer.json"))
        model = Settings.read(folder_with("config.json") / "config.json", optional=True)
        generation = hub.generation_config(folders)
        backend = files.backend(model.get("model_type", str, ""))
        names = files.named_tokens(backend)

        def ids(kind: str) -> list[int]:
            configs = generation, model, model.section("text_config")
            named: list[Any] = [backend.token_to_id(names[kind])] if kind in names else []
            return [i for config in configs for i in _ids(config, f"{kind}_id")] + named

        return cls(
            backend,
            eos_ids=frozenset(ids("eos_token")),
            bos_id=next(iter(ids("bos_token")), None),
            template=files.template(),
            template_tokens=names,
            tools_template=files.template("tool_use"),
            files=files,
            generation=generation,
        )

    @classmethod
    def of_characters(cls, characters: Iterable[str]) -> "Tokenizer":
        vocabulary = {character: i for i, character in enumerate(sorted(characters))}
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
        backend.decoder = tokenizers.decoders.Fuse()
        return cls(backend)

    def write(self, folder: Path) -> None:
        """Writes files that `read` and transformers both open."""
        self.backend.save(str(folder / "tokenizer.json"))
        stored = self.files.settings.values if self.files else {}
        own = {key: stored[key] for key in _KEPT_SETTINGS if key in stored}
        own |= {"tokenizer_class": "PreTrainedTokenizerFast", **self.template_tokens}
        generation = {**self.generation.values, **self.special_ids}
        for name, values in ("tokenizer_config", own), ("generation_config", generation):
            (folder / f"{name}.json").write_text(json.dumps(values, indent=2) + "\n")
        templates = {"chat_template.jinja": self.template, TOOLS_TEMPLATE: self.tools_template}
        for name, template in templates.items():
            if template:
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_text(template, "utf-8")

    @property
    def templates(self) -> str:
        """The text of all its chat templates."""
        return f"{self.template or ''}\n{self.tools_template or ''}"

    @property
    def special_ids(self) -> dict[str, Any]:
        """The BOS and EOS ids, as config.json names them."""
        return {"bos_token_id": self.bos_id, "eos_token_id": sorted(self.eos_ids) or None}

    @functools.cached_property
    def size(self) -> int:
        return max(self.backend.get_vocab().values()) + 1

    @functools.cached_property
    def token_bytes(self) -> list[bytes]:
        return token_bytes(self.backend, self.size)

    @functools.cached_property
    def is_byte_level(self) -> bool:
        """Whether each token decodes to the same bytes, whatever tokens are beside it."""
        return isinstance(self.backend.decoder, tokenizers.decoders.ByteLevel)

    def showing(self, names: Iterable[str]) -> "Tokenizer":
        """Returns a tokenizer whose `decode` keeps those tokens, even if they are special."""
        wanted = {*names}
        shown = frozenset(i for i, name in self.special_tokens.items() if name in wanted)
        return dataclasses.replace(self, shown=shown)

    @property
    def opening(self) -> list[int]:
        """The ids that every text gets before its own, such as BOS."""
        encoding = self.backend.encode("a")
        return encoding.ids[: [*encoding.sequence_ids, 0].index(0)]

    def encode(self, text: str, limit: int, add_special_tokens: bool = True) -> list[int]:
        """Adds the tokens that the model expects around a text. An empty text becomes BOS."""
        if not isinstance(text, str):
            raise TypeError(f"a prompt must be a string, not {type(text).__name__}")
        self._check_length(text, limit, self.backend)
        self.check_characters(text)
        # Unlike `encode`, this frees the GIL.
        ids = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        if not add_special_tokens:
            return ids
        if not ids and not text and self.bos_id is not None:
            return [self.bos_id]
        if not ids:
            raise ValueError(f"the prompt {text[:40]!r} gives this model no token to start from")
        return ids

    def escaped(self, text: str) -> str:
        """Keeps `encode_rendered` from reading special tokens in a user's text."""
        return self._escaper.escaped(text)

    def unescaped(self, text: str) -> str:
        return self._escaper.unescaped(text)

    def encode_rendered(self, texts: list[str], limit: int | None = None) -> list[list[int]]:
        """Returns the ids of texts in which all that came from a user is `escaped`."""
        backend = self._escaper.backend_for(texts)
        if limit:
            for text in texts:
                self._check_length(text, limit, backend)
        return [each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False)]

    @functools.cached_property
    def _escaper(self) -> Escaper:
        return Escaper(self.backend, self.special_tokens.values())

    @functools.cached_property
    def special_tokens(self) -> dict[int, str]:
        added = self.backend.get_added_tokens_decoder()
        return {i: token.content for i, token in added.items() if token.special}

    @functools.cached_property
    def hidden_tokens(self) -> dict[int, str]:
        """The special tokens that `decode` leaves out."""
        return {i: name for i, name in self.special_tokens.items() if i not in self.shown}

    def decode(self, ids: Sequence[int]) -> str:
        if not self.shown:
            return self.backend.decode(ids, skip_special_tokens=True)
        kept = [i for i in ids if i not in self.hidden_tokens]
        return self.backend.decode(kept, skip_special_tokens=False)

    def check_embedded(self, largest_id: int, vocabulary: int) -> None:
        if largest_id >= vocabulary:
            token = self.backend.id_to_token(largest_id)
            raise ValueError(f"the model has no embedding for the token {token!r}")

    def check_characters(self, text: str) -> None:
        """Refuses a character that a character model has never seen, and would silently drop."""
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

    def _check_length(self, text: str, limit: int, backend: tokenizers.Tokenizer) -> None:
        """Refuses a text that is far past the limit, after tokenizing little more than fits."""
        # Encoding raises for a lone surrogate, which is what undecodable input becomes.
        if len(text.encode()) <= max(_USUAL_BYTES_PER_TOKEN * limit, _PIECE):
            return
        count = 0
        for start in range(0, len(text), _PIECE):
            [piece] = backend.encode_batch_fast([text[start : start + _PIECE]])
            if (count := count + len(piece) - _TOKENS_PER_CUT) > limit:
                raise ValueError(f"{len(text)} characters cannot fit the context of {limit} tokens")


def _ids(settings: Settings, key: str) -> list[int]:
    value = settings.values.get(key)
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(each) is int for each in ids):
        raise settings.error(f"{key} must be an id or a list of ids, not {value!r}")
    return ids
