"""Continues a prompt with what `python -m infer.export` wrote, and nothing of this project.

pip install jax flatbuffers "tokenizers<1"
python run_export.py FOLDER PROMPT [NEW_TOKENS]
"""

import json
import sys
from pathlib import Path

import jax
import numpy as np
from tokenizers import Tokenizer


def generate(folder: Path, prompt: list[int], count: int) -> list[int]:
    about = json.loads((folder / "export.json").read_bytes())
    if about["version"] != 1:
        sys.exit(f"error: the export has format {about['version']}, and this script reads 1")
    if not 0 < len(prompt) < about["context"]:
        sys.exit(f"error: the prompt has {len(prompt)} tokens, not 1 to {about['context'] - 1}")
    width = min(width for width in about["prompt_widths"] if width >= len(prompt))
    prefill, decode = (
        jax.export.deserialize(bytearray((folder / f"{name}.jax").read_bytes()))
        for name in (f"prefill-{width}", "decode")
    )
    stored = zip(np.load(folder / "weights.npz").values(), decode.in_avals, strict=False)
    weights = [jax.device_put(array.view(kind.dtype)) for array, kind in stored]

    batch = about["batch"]  # Here every row gets the same prompt.
    tokens = np.zeros((batch, width), np.int32)
    lengths = np.full(batch, len(prompt), np.int32)
    tokens[:, : len(prompt)] = prompt
    greedy = {"keys": np.zeros((batch, 2), np.uint32), "temperature": 0.0, "top_k": 1, "top_p": 1.0}
    step = jax.jit(decode.call, donate_argnums=1)  # Donating lets XLA update the cache in place.

    state, chosen = prefill.call(weights, tokens, lengths, greedy)
    new = chosen[:, 0].tolist()
    ends = about["eos_token_id"] or []
    count = min(count, about["context"] - len(prompt))
    while len(new) < count and not set(new) & set(ends):
        state, chosen = step(weights, state, greedy)
        new += chosen[:, 0].tolist()
    return new[: min([count, *(new.index(end) for end in ends if end in new)])]


def main(folder: str, prompt: str, count: str = "64") -> None:
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    ids = tokenizer.encode(prompt).ids
    new = generate(Path(folder), ids, int(count))
    print(new, file=sys.stderr)
    print(tokenizer.decode(ids + new))


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) in (3, 4) else sys.exit(__doc__)
