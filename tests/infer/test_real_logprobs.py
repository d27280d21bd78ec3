"""A real model's log-probabilities on the kernels, against transformers' in float32."""

from pathlib import Path

import numpy as np
import pytest

import pallas_kernels as pk
from infer import Engine
from tests.hub import SMOLLM2, first_served
from tests.support import full_size

LICENSE = (Path(__file__).parents[2] / "LICENSE").read_text("utf-8")


@pytest.mark.hub
@full_size
def test_the_error_is_within_twice_that_of_transformers_in_bfloat16():
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    name = first_served(*SMOLLM2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompts = [tokenizer.encode(LICENSE[40 * i : 90 * i + 20]) for i in range(12)]
    options = {"max_new_tokens": 64, "temperature": 0.8, "seed": 0, "ignore_eos": True}
    with pk.use_implementation("pallas"):
        engine = Engine.load(name, "bfloat16", cache_tokens=8192)
        results = engine.generate(prompts, logprobs=0, prompt_logprobs=True, **options)

    @torch.no_grad()
    def theirs(dtype):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).cuda()
        for prompt, result in zip(prompts, results, strict=True):
            ids = torch.tensor([*prompt, *result.token_ids]).cuda()
            logprobs = model(ids[None, :-1]).logits[0].float().log_softmax(1)
            yield from logprobs.gather(1, ids[1:, None])[:, 0].tolist()

    ours = np.concatenate([[*each.prompt_logprobs, *each.logprobs] for each in results])
    exact, rounded = (np.array(list(theirs(dtype))) for dtype in (torch.float32, torch.bfloat16))
    error, peer = np.abs(ours - exact), np.abs(rounded - exact)
    print(f"{len(exact)} tokens; mean and worst error: ours {error.mean():.4f}, {error.max():.3f}")
    print(f"transformers in bfloat16 {peer.mean():.4f}, {peer.max():.3f}")
    assert error.mean() <= 2 * peer.mean()
    assert error.max() <= 2 * peer.max()
