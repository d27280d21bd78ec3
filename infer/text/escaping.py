"""Keeps the names of special tokens in a user's text from becoming those tokens.

A mark goes inside each name before the template sees it. The tokenizer finds the template's own
special tokens first, and then drops the marks between them.
"""

import functools
import itertools
import json
import re
from collections.abc import Iterable

import tokenizers

# Digits pass unchanged through `tojson`, `repr` and changes of case, which templates apply.
_MARK = "740192836501928374650918"


class Escaper:
    def __init__(self, backend: tokenizers.Tokenizer, names: Iterable[str]) -> None:
        self._backend = backend
        names = sorted(names)
        self._starts = {name[0] for name in names}
        self._first_of_a_name = re.compile(f"(?={_any_of(names)}).", re.DOTALL)

    def escaped(self, text: str) -> str:
        if not any(start in text for start in self._starts):
            return text
        return self._first_of_a_name.sub(rf"\g<0>{_MARK}", text)

    def unescaped(self, text: str) -> str:
        return text.replace(_MARK, "")

    def backend_for(self, texts: Iterable[str]) -> tokenizers.Tokenizer:
        return self._unescaping if any(_MARK in text for text in texts) else self._backend

    @functools.cached_property
    def _unescaping(self) -> tokenizers.Tokenizer:
        values = json.loads(self._backend.to_str())
        drop = {"type": "Replace", "pattern": {"String": _MARK}, "content": ""}
        steps = [drop, *filter(None, [values["normalizer"]])]
        values["normalizer"] = {"type": "Sequence", "normalizers": steps}
        for token in values["added_tokens"]:
            token["normalized"] &= not token["special"]
        return tokenizers.Tokenizer.from_str(json.dumps(values))


def _any_of(names: list[str]) -> str:
    """Returns a pattern for sorted names. It is a trie, so their number does not slow a search."""
    if len(names) < 2 or not names[0]:
        return re.escape("".join(names[:1]))
    branches = (
        re.escape(first) + _any_of([name[1:] for name in group])
        for first, group in itertools.groupby(names, lambda name: name[0])
    )
    return f"(?:{'|'.join(branches)})"
