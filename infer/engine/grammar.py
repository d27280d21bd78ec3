"""Constrained output: llguidance follows each text, and says which tokens may come next."""

import concurrent.futures
import functools
import itertools
import os
import threading
from collections.abc import Mapping

import llguidance
import llguidance.numpy
import numpy as np

from infer.text.tokenizer import Tokenizer

# llguidance compiles by recursion, so a chain of 1000 references overflows a thread's usual stack.
_STACK_BYTES = 2**29
_STACK_LOCK = threading.Lock()
# Forcing would hold known text to one tokenization, and call back into Python to find it.
_HEADER = '%llguidance {"no_forcing": true}\n'
# Copies of a matcher share its lexer's tables, and with them a lock. So that masks can be made on
# all cores, a grammar's texts take turns among this many compilations of it.
_LEXERS = min(4 * (os.cpu_count() or 1), 64)
_LONG = 4096  # A grammar of this many characters takes long to compile, so it gets fewer.
_LEXERS_IF_LONG = 4
_LIMITS = llguidance.LLParserLimits(max_items_in_row=30_000, verbose_errors=False)
# llguidance allows all tokens of a slice at once if it can, and tries the others one by one. Its
# own slices are too coarse near the end of a string with `maxLength`, where a mask then takes 2 ms.
_IN_STRING = r'[^"\\\x00-\x1F\x7F]'
_SLICES = [
    r"[\x20\x0A\x0D\x09]+",
    *(f"{_IN_STRING}{{1,{length}}}" for length in (*range(1, 11), 16, 30)),
    f"{_IN_STRING}+",
]


class Constraint:
    """One text's place in its grammar."""

    def __init__(self, start: llguidance.LLMatcher, lexer: int) -> None:
        self._start = start
        self.matcher = start.deep_copy()
        self.lexer = lexer
        self.is_complete = False
        self.error: ValueError | None = None

    def take(self, token: int) -> None:
        """Takes the text's next token."""
        # A matcher that has failed allows only EOS, and takes it.
        if not self.matcher.is_error() and self.matcher.consume_token(token):
            self.is_complete = self.matcher.is_stopped()
        else:
            self.error = ValueError(
                f"the text cannot go on under its schema: {_error(self.matcher)}"
            )

    def after(self, tokens: list[int]) -> "Constraint":
        """Returns a new constraint of the same grammar, which has taken just these tokens."""
        other = Constraint(self._start, self.lexer)
        other.matcher.consume_tokens(tokens)
        return other


class Grammars:
    """Compiles grammars in llguidance's Lark syntax, for the ids below `vocabulary`."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        words = _Vocabulary(tokenizer, vocabulary)
        self._tokenizer = llguidance.LLTokenizer(
            llguidance.TokenizerWrapper(words), eos_token=words.eos_ids, slices=_SLICES
        )
        self._compiled = functools.lru_cache(256)(lambda text, _: _compile(self._tokenizer, text))
        self._turns = functools.lru_cache(256)(lambda _: itertools.count())

    def check(self, grammar: str) -> None:
        self._compiled(grammar, 0)

    def start(self, grammar: str) -> Constraint:
        lexer = next(self._turns(grammar)) % (_LEXERS if len(grammar) < _LONG else _LEXERS_IF_LONG)
        return Constraint(self._compiled(grammar, lexer), lexer)


def masks(constraints: Mapping[int, Constraint], rows: int, words: int) -> np.ndarray:
    """Returns a set bit for each token that may come next in each row, and for all in a free row.

    It works on all cores, and without the GIL.
    """
    result = np.empty((rows, words), np.int32)
    result[[row for row in range(rows) if row not in constraints]] = -1
    # A thread takes a run of matchers, so those that share a lexer's lock are put together.
    ordered = sorted(constraints, key=lambda row: constraints[row].lexer)
    matchers = [(constraints[row].matcher, row) for row in ordered]
    llguidance.numpy.fill_next_token_bitmask_par(_executor(), matchers, result)
    return result


class _Vocabulary:
    """What llguidance needs of a tokenizer. It wants an EOS, so one more id can stand for it."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self.tokens = [*tokenizer.token_bytes[:size], b"<end>"]
        self.eos_ids = sorted(i for i in tokenizer.eos_ids if i < size) or [size]
        self.eos_token_id = self.eos_ids[0]
        self._backend = tokenizer.backend
        silent = {size, *self.eos_ids, *tokenizer.hidden_tokens}
        self.special_token_ids = [i for i in sorted(silent) if i <= size]

    def __call__(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False).ids


def _compile(tokenizer: llguidance.LLTokenizer, grammar: str) -> llguidance.LLMatcher:
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        with _STACK_LOCK:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                made = pool.submit(
                    llguidance.LLMatcher, tokenizer, _HEADER + grammar, log_level=0, limits=_LIMITS
                )
            finally:
                threading.stack_size(usual)
        matcher = made.result()
    matcher.compute_bitmask()  # It finds a grammar that allows no first token.
    if matcher.is_error() or matcher.is_stopped():
        raise ValueError(f"the schema or pattern cannot be enforced: {_error(matcher)}")
    return matcher


def _error(matcher: llguidance.LLMatcher) -> str:
    if "NoExtensionBias" in (error := matcher.get_error() or "NoExtensionBias"):
        return "no token of this model fits"
    return " ".join(error.split("\n   ")[0].rpartition("compile JSON schema: ")[2].split())[:300]


@functools.cache
def _executor() -> llguidance.LLExecutor:
    return llguidance.LLExecutor()
