"""The inputs for which fixtures/encoders has sentence-transformers' results."""

from pathlib import Path

FOLDER = Path(__file__).parent.parent / "fixtures" / "encoders"
REAL = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
]
REAL_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"

_LONG = " ".join(f"The {word} flows to the sea." for word in ["river", "rain", "melted snow"] * 900)
TEXTS = [
    "The cat sat.",
    "",
    _LONG,
    "a",
    "  Spaces,\n\tand a last one ",
    "Un café, 東京, 🙂?",
    "a <pad> or [SEP] in it",
    _LONG[:170],
    " " * 20_000 + "after much space",
]
_QUERIES = "Where is a cat?", "", _LONG[:30], _LONG[:1500], _LONG[:3000]
PAIRS = [(query, text) for query in _QUERIES for text in (*TEXTS, _LONG[:1500])]
