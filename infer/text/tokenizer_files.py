"""Reads a tokenizer's files as transformers 5 does. tokenizer.json alone is not the whole of it."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

from models.files.hub import TOOLS_TEMPLATE
from models.files.json_config import Settings

_FLAGS = "single_word", "lstrip", "rstrip", "normalized", "special"
# For these model types transformers ignores a tokenizer_class of LlamaTokenizer.
_KEEP_THEIR_FILE = "mistral", "ministral", "phi3", "granite", "olmo2", "smollm3", "qwen2"
_CLASS_TOKENS = {
    "llamatokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "gemmatokenizer": {"bos_token": "<bos>", "eos_token": "<eos>", "unk_token": "<unk>"},
    "gpt2tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "qwen2tokenizer": dict.fromkeys(("eos_token", "unk_token"), "<|endoftext|>"),
}


@dataclasses.dataclass(frozen=True)
class TokenizerFiles:
    folder: Path
    settings: Settings  # tokenizer_config.json

    @classmethod
    def open(cls, folder: Path) -> "TokenizerFiles":
        if not (folder / "tokenizer.json").exists():
            raise FileNotFoundError(
                f"{folder} has no tokenizer.json. In transformers, "
                "AutoTokenizer.from_pretrained(source).save_pretrained(folder) makes it, where the "
                "source has a tokenizer.model or a vocab.json, or is this model's base"
            )
        settings = Settings.read(folder / "tokenizer_config.json", optional=True)
        if "added_tokens_decoder" in settings.values:  # It replaces two older files.
            return cls(folder, settings)
        names, added = (
            Settings.read(folder / f"{name}.json", optional=True)
            for name in ("special_tokens_map", "added_tokens")
        )
        by_id = {str(added.get(content, int)): {"content": content} for content in added.values}
        values = {**settings.values, **names.values, "added_tokens_decoder": by_id}
        return cls(folder, Settings(values, settings.source))

    def stored(self) -> tokenizers.Tokenizer:
        """Returns the tokenizer that tokenizer.json alone describes."""
        path = self.folder / "tokenizer.json"
        try:
            backend = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
        except Exception as error:  # The library raises nothing more specific.
            raise ValueError(f"cannot read {path}: {error}") from None
        backend.no_padding()
        backend.no_truncation()
        return backend

    def backend(self, model_type: str) -> tokenizers.Tokenizer:
        """Returns the tokenizer with what the other files add and change."""
        backend = self.stored()
        if self._class == "llamatokenizer" and model_type.lower() not in _KEEP_THEIR_FILE:
            self._rebuild_as_llama(backend)
        elif self._class in ("berttokenizer", "mpnettokenizer"):
            self._rebuild_as_bert(backend)
        elif self._class == "xlmrobertatokenizer":
            self._rebuild_as_xlm_roberta(backend)
        added = self.settings.section("added_tokens_decoder")
        if not all(key.isdecimal() for key in added.values):
            raise added.error("its keys must be ids")
        known = {token.content: token for token in backend.get_added_tokens_decoder().values()}
        for key in sorted(added.values, key=int):
            token = added.section(key)
            content = token.get("content", str)
            flags = {flag: token.get(flag, bool) for flag in _FLAGS if flag in token.values}
            if flags or content not in known:
                known[content] = tokenizers.AddedToken(content, **flags)
                backend.add_tokens([known[content]])
        for content in *self.named_tokens(backend).values(), *self._unnamed_tokens():
            if content not in known:
                backend.add_special_tokens([content])
        return backend

    def named_tokens(self, backend: tokenizers.Tokenizer) -> dict[str, str]:
        """Returns the tokens with names such as `eos_token`, which a chat template can use."""
        usual = _CLASS_TOKENS.get(self._class, {}).items()
        values = {key: text for key, text in usual if backend.token_to_id(text) is not None}
        extra = self.settings.values.get("extra_special_tokens")
        values |= {**self.settings.values, **(extra if isinstance(extra, dict) else {})}
        texts = {key: _content(value) for key, value in values.items() if key.endswith("_token")}
        return {key: text for key, text in texts.items() if text}

    def template(self, name: str = "default") -> str | None:
        own = "chat_template.jinja" if name == "default" else TOOLS_TEMPLATE
        if (path := self.folder / own).exists():
            return path.read_text("utf-8-sig")
        if (self.folder / "chat_template.jinja").exists():  # The files replace the config's.
            return None
        if isinstance(listed := self.settings.values.get("chat_template"), list):
            named = [Settings(t, self.settings.source) for t in listed if isinstance(t, dict)]
            return {s.get("name", str): s.get("template", str) for s in named}.get(name)
        return self.settings.get("chat_template", str, "") or None if name == "default" else None

    def gives_token_types(self, model_type: str) -> bool:
        """Returns whether the model is told to which text of a pair each token belongs."""
        usual = (self._class or f"{model_type.lower()}tokenizer") == "berttokenizer"
        names = self.settings.get("model_input_names", list, ["token_type_ids"] * usual)
        return "token_type_ids" in names

    @property
    def _class(self) -> str:
        return self.settings.get("tokenizer_class", str, "").lower().removesuffix("fast")

    def _unnamed_tokens(self) -> Iterator[str]:
        for key in "additional_special_tokens", "extra_special_tokens":
            if isinstance(listed := self.settings.values.get(key), list):
                yield from filter(None, map(_content, listed))

    def _rebuild_as_llama(self, backend: tokenizers.Tokenizer) -> None:
        """Sets up the spaces as transformers' LlamaTokenizer does.

        Older files put a space after every special token, which only `legacy` asks for.
        """
        if "ByteLevel" in f"{backend.pre_tokenizer}{backend.decoder}":
            return
        prefixes = self.settings.get("add_prefix_space", bool, True)
        scheme = "always" if self.settings.get("legacy", bool, False) else "first"
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(
            "▁", scheme if prefixes else "never", False
        )
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", int(prefixes))])

    def _rebuild_as_bert(self, backend: tokenizers.Tokenizer) -> None:
        """Takes the case and the accents from tokenizer_config.json, as BertTokenizer does."""
        if isinstance(backend.normalizer, normalizers.BertNormalizer):
            lowers = self.settings.get("do_lower_case", bool, True)
            backend.normalizer = normalizers.BertNormalizer(
                handle_chinese_chars=self.settings.get("tokenize_chinese_chars", bool, True),
                strip_accents=self.settings.get("strip_accents", bool, lowers),
                lowercase=lowers,
            )

    def _rebuild_as_xlm_roberta(self, backend: tokenizers.Tokenizer) -> None:
        """Splits at whitespace first, as XLMRobertaTokenizer does, so a last space is no token."""
        scheme = "always" if self.settings.get("add_prefix_space", bool, True) else "never"
        steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace("▁", scheme)]
        backend.pre_tokenizer = pre_tokenizers.Sequence(steps)


def _content(token: Any) -> str | None:
    """Returns the text of a token, which is saved as a string or as an object with its content."""
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else None
