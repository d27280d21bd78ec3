"""Makes the engine's runner and its speculator, from the `speculate` that a user gives."""

import functools
from typing import Literal

from jax.typing import DTypeLike

from infer.engine.device.capacity import Buckets
from infer.engine.device.compiler import Progress
from infer.engine.device.runner import Runner
from infer.engine.speculation.draft_model import DraftModel
from infer.engine.speculation.ngram import Ngrams
from infer.engine.speculation.speculator import STEP_TOKENS, Speculator
from infer.text.tokenizer import Tokenizer
from models.files import hub
from models.loading import load_with_folders
from models.text.base import LanguageModel
from models.towers.read import Vision

type Speculate = Literal["ngram", "mtp"] | LanguageModel | None


def is_mtp(source: hub.Source | None) -> bool:
    return isinstance(source, str) and source.lower() == "mtp"


def opened(source: hub.Source | None, dtype: DTypeLike, tokenizer: Tokenizer) -> Speculate:
    if not source:
        return None
    if isinstance(source, str) and source.lower() == "ngram":
        return "ngram"
    if is_mtp(source):
        return "mtp"
    model, folders = load_with_folders(source, dtype)
    theirs = Tokenizer.read(*folders).backend.get_vocab()
    ours = tokenizer.backend.get_vocab()
    if different := {token for token, _ in theirs.items() ^ ours.items()}:
        raise ValueError(
            f"the draft model {source} has another vocabulary: {len(different):,} tokens differ, "
            f"such as {min(different)!r}"
        )
    return model


def runner_and_speculator(
    model: LanguageModel,
    vocabulary: int,
    cache_tokens: int | None,
    progress: Progress,
    speculate: Speculate,
    vision: Vision | None,
) -> tuple[Runner, Speculator | None]:
    runner_with = functools.partial(
        Runner, model, vocabulary, cache_tokens, progress, vision=vision
    )

    def with_small_steps(buckets: Buckets) -> Buckets:
        return buckets.with_tokens(*STEP_TOKENS)

    if speculate is None:
        return runner_with(), None
    if speculate == "ngram":
        runner = runner_with(with_small_steps)
        return runner, Speculator(Ngrams(), runner.limits.burst)
    if speculate == "mtp":
        if not model.config.drafting_head:
            raise ValueError('speculate "mtp" needs a model from load(..., drafting_head=True)')
        return runner_with(Buckets.drafting), None
    if not isinstance(speculate, LanguageModel):
        raise TypeError(f'speculate must be "ngram", "mtp" or a model, not {speculate!r:.60}')
    if speculate.vocabulary < vocabulary:
        raise ValueError(f"the draft model has {speculate.vocabulary} of the {vocabulary} tokens")
    if speculate.config.is_recurrent:
        raise ValueError(
            "a draft model cannot have recurrent layers, which cannot take back a wrong guess; "
            'speculate "mtp" or "ngram" works for such a family'
        )
    runner = runner_with(with_small_steps, [speculate])
    second = Runner(
        speculate,
        vocabulary,
        max(pool.pages for pool in runner.limits.pools) * runner.limits.page_size,
        progress,
        lambda buckets: DraftModel.resized(with_small_steps(buckets)),
    )
    return runner, Speculator(DraftModel(second), runner.limits.burst)
