"""Times tokenizing and embedding, beside sentence-transformers at its best batch size and vLLM.

The texts are passages of Python's language reference, which comes with the interpreter. The models
have their true shapes and random weights, and a WordPiece tokenizer that is trained on the texts.
"""

import functools
import importlib.util
import pkgutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import numpy as np
import tokenizers

from benchmarks.harness.isolation import in_fresh_process
from benchmarks.harness.result import Result
from infer import Encoder

_PEER = "benchmarks.peers.sentence_encoders"
_SHORTEST, _LONGEST = 10, 500  # Tokens in a text.
_QUERY = "How is an exception raised?"


class Sizes(NamedTuple):
    layers: int
    width: int
    texts_on_a_cpu: int
    texts_on_a_gpu: int


_MINILM = Sizes(6, 384, 100, 20_000)
_BERT_BASE = Sizes(12, 768, 32, 10_000)


def cases() -> dict[str, Callable[[], Result]]:
    runs: dict[str, Callable[[str], Result]] = {
        "embed MiniLM-L6, texts of 10 to 500 tokens": functools.partial(_bulk, _MINILM),
        "embed BERT-base, texts of 10 to 500 tokens": functools.partial(_bulk, _BERT_BASE),
        "embed MiniLM-L6, one short query": functools.partial(_query, _MINILM),
    }
    return {name: functools.partial(run, name) for name, run in runs.items()}


def _bulk(sizes: Sizes, name: str) -> Result:
    on_cpu = jax.default_backend() == "cpu"
    texts, tokens = passages(sizes.texts_on_a_cpu if on_cpu else sizes.texts_on_a_gpu)
    batch_sizes = (1, 4, 16) if on_cpu else (32, 128, 512)
    ours, peers = _seconds(sizes, texts, batch_sizes, 3, with_vllm=sizes == _BERT_BASE)
    rates = {peer: tokens / seconds for peer, seconds in peers.items()}
    rate = f"{len(texts) / ours:,.0f} texts/s"
    return Result(name, "tokens/s", tokens / ours, rates, next(iter(peers.values())) / ours, rate)


def _query(sizes: Sizes, name: str) -> Result:
    ours, peers = _seconds(sizes, [_QUERY], (1,), rounds=200)
    [peer] = peers.values()
    return Result(name, "ms", 1e3 * ours, {"sentence-transformers": 1e3 * peer}, peer / ours)


def _seconds(
    sizes: Sizes,
    texts: list[str],
    batch_sizes: tuple[int, ...],
    rounds: int,
    with_vllm: bool = False,
) -> tuple[float, dict[str, float]]:
    """Returns our time and each peer's, and checks that the vectors agree."""
    with tempfile.TemporaryDirectory() as folder:
        expected, peers = in_fresh_process(_time_peer, folder, sizes, texts, batch_sizes, rounds)
        vectors, ours = in_fresh_process(_time_ours, folder, texts, rounds)
        if with_vllm and importlib.util.find_spec("vllm"):
            peers["vLLM"] = in_fresh_process(_time_vllm, folder, texts, rounds)
    if (cosine := (vectors * expected).sum(axis=1).min()) < 0.999:
        raise AssertionError(f"a vector's cosine to sentence-transformers' is {cosine}")
    return ours, peers


def _time_peer(
    folder: str, sizes: Sizes, texts: list[str], batch_sizes: tuple[int, ...], rounds: int
) -> tuple[np.ndarray, dict[str, float]]:
    peer = pkgutil.resolve_name(_PEER)
    model = peer.written(folder, _tokenizer().get_vocab(), sizes.layers, sizes.width)
    some = texts[: 3 * max(batch_sizes)]

    def trial(size: int) -> float:
        return _timed(functools.partial(model.encode, some, batch_size=size), 1)[1]

    best = min(batch_sizes, key=trial)
    vectors, seconds = _timed(functools.partial(model.encode, texts, batch_size=best), rounds)
    return vectors, {f"sentence-transformers, batch {best}": seconds}


def _time_vllm(folder: str, texts: list[str], rounds: int) -> float:
    from benchmarks.peers.vllm_engine import embedder  # It is not among the extras.

    return _timed(functools.partial(embedder(folder), texts), rounds)[1]


def _time_ours(folder: str, texts: list[str], rounds: int) -> tuple[np.ndarray, float]:
    return _timed(functools.partial(Encoder.load(folder).embed, texts), rounds)


def _timed(call: Callable[[], Any], rounds: int) -> tuple[np.ndarray, float]:
    """Returns the result of a first call, which is not timed, and the median of the others."""
    result = call()
    seconds = []
    for _ in range(rounds):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return result.astype(np.float32), statistics.median(seconds)


def passages(count: int) -> tuple[list[str], int]:
    """Returns texts whose lengths are drawn evenly, and the sum of their tokens."""
    text = " ".join(" ".join(topics.values()).split())
    starts = [start for start, _ in _tokenizer().encode(text).offsets[1:-1]]
    random = np.random.default_rng(0)
    lengths = random.integers(_SHORTEST, _LONGEST, count, endpoint=True)
    firsts = random.integers(len(starts) - _LONGEST, size=count)
    texts = [text[starts[i] : starts[i + n - 2]] for i, n in zip(firsts, lengths, strict=True)]
    return texts, sum(map(len, _tokenizer().encode_batch(texts)))


@functools.cache
def _tokenizer() -> tokenizers.BertWordPieceTokenizer:
    trained = tokenizers.BertWordPieceTokenizer()
    trained.train_from_iterator(topics.values(), show_progress=False)
    return tokenizers.BertWordPieceTokenizer(trained.get_vocab())
