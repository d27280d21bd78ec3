"""With any draft, the output is that of the model alone."""

import collections
import shutil

import numpy as np
import pytest
import scipy.stats

import pallas_kernels as pk
from infer import Request, generate
from infer.engine.limits import Limits, PoolSize
from infer.engine.scheduler import Scheduler
from infer.engine.sequence import Sequence
from infer.engine.speculation.ngram import Ngrams
from tests.checkpoints import edit_json
from tests.infer.engines import (
    CONTEXT,
    LETTERS,
    assert_greedy,
    assert_same,
    counts,
    exact_arithmetic,  # noqa: F401
    ids,
    logits_of,
    long_checkpoint,
    small_engine,
)
from tests.models.test_checkpoints import edit_tensors
from tests.support import KERNEL, runs_attention


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return long_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def similar(folder, tmp_path_factory):
    """A model that agrees with it on most tokens."""
    copy, random = tmp_path_factory.mktemp("draft") / "model", np.random.default_rng(0)
    edit_tensors(
        shutil.copytree(folder, copy),
        lambda tensors: {
            name: (w * random.normal(1, 0.05, w.shape)).astype(w.dtype)
            for name, w in tensors.items()
        },
    )
    return copy


@pytest.fixture(scope="module")
def plain(folder):
    return small_engine(folder)


@pytest.fixture(scope="module", params=["ngram", pytest.param("model", marks=pytest.mark.slow)])
def engine(request, folder, similar):
    source = similar if request.param == "model" else "ngram"
    return small_engine(folder, speculate=source, cache_tokens=CONTEXT + 64)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.3, "seed": 1, "logprobs": 2, "prompt_logprobs": True},
        {"temperature": 0.5, "top_k": 3, "seed": 2, "logprobs": 0},
        {"max_new_tokens": 999},
    ],
    ids=str,
)
def test_the_same_tokens(engine, plain, options):
    """The cache is too small for all, so some are evicted."""
    prompts = [ids(length, length) for length in (5, 60, 125, 9, 61)]
    options, before = {"max_new_tokens": 70, "ignore_eos": True} | options, counts(engine)
    for some in prompts[:1], prompts:
        assert_same(engine.generate(some, **options), plain.generate(some, **options))
    accepted, drafted = counts(engine) - before
    assert 0 < accepted <= drafted
    assert engine.statistics().cache_pages_used == 0


@pytest.mark.slow
def test_a_model_that_drafts_for_itself_is_always_right(folder):
    """Its four guesses are cut to the rows of logits that are left, so its cache must rewind."""
    engine = small_engine(folder, speculate=folder)
    options = {"temperature": 1, "top_p": 0.9, "max_new_tokens": 150, "ignore_eos": True, "seed": 0}
    for prompts in [ids(70)], [ids(70), ids(3)]:
        engine.generate(prompts, **options)
    accepted, drafted = counts(engine)
    assert accepted == drafted > 200


class Oracle(Ngrams):
    """Knows what follows, and is wrong at every `period`th position."""

    def __init__(self, tokens, period=10**6):
        self.tokens = [(t + 1) % LETTERS if i % period == 0 else t for i, t in enumerate(tokens)]

    def remove(self, _):
        pass

    def can_draft(self, _):
        return True

    def draft(self, transcripts, count, _):
        return {each: tuple(self.tokens[each.length :][:count]) for each in transcripts}


@pytest.fixture(scope="module")
def ngram_engine(folder):
    return small_engine(folder, speculate="NGRAM")


@pytest.fixture
def guided(ngram_engine, plain, monkeypatch):
    """Makes an engine that is told the answer to a prompt; and gives that answer."""
    options = {"temperature": 1, "seed": 3, "max_new_tokens": 200}

    def make(period=10**6):
        [whole] = plain.generate([prompt := ids(7)], ignore_eos=True, **options)
        oracle = Oracle(prompt + whole.token_ids, period)
        monkeypatch.setattr(ngram_engine._loop.speculator, "drafter", oracle)
        return ngram_engine, Request(prompt, ignore_eos=True, **options), whole

    return make


@pytest.mark.slow
def test_a_text_ends_inside_a_run_of_accepted_tokens(guided, plain):
    engine, request, whole = guided()
    limits = [{"max_new_tokens": n} for n in range(2, 12)]
    limits += [{"stop": whole.text[i : i + 2]} for i in range(3, 9)]
    limits += [{"stop_token_ids": [token]} for token in whole.token_ids[3:9]]
    for limit in limits:
        for logprobs in None, 2:
            own = Request(request.prompt, **request.options | limit, logprobs=logprobs)
            assert_same(engine.generate(own), plain.generate(own))
    before = counts(engine)
    assert "".join(engine.stream(request)) == whole.text
    assert (counts(engine) - before)[0] > 145  # Three of each step's four rows of logits.


@pytest.mark.slow
def test_beside_penalties_and_log_probabilities(guided, plain):
    engine, request, _ = guided(6)
    scored = Request(request.prompt, **request.options | {"logprobs": 2})
    requests = [scored, Request("abab", repetition_penalty=2), Request("ab", prompt_logprobs=True)]
    before, options = counts(engine), {"max_new_tokens": 40, "ignore_eos": True}
    ours, theirs = (each.generate(requests, **options) for each in (engine, plain))
    assert_same(ours, theirs)
    assert ours[0].top_logprobs and ours[2].prompt_logprobs and (counts(engine) - before)[0] > 10


@pytest.mark.slow
def test_it_backs_off_from_wrong_drafts_and_large_batches(guided):
    engine, request, whole = guided(1)
    before = counts(engine)
    assert engine.generate(request) == [whole]
    accepted, drafted = counts(engine) - before
    assert accepted == 0 < drafted <= 7 * 7

    scheduler = Scheduler(Limits((PoolSize(99),), 4, 99, 16, (64,)))
    for rows in range(1, 10):
        scheduler.add(Sequence([rows], 99, 99))
        scheduler.schedule()
        assert len(engine._loop.speculator.candidates(scheduler)) == (rows if rows <= 8 else 0)


@pytest.mark.rotated
@pytest.mark.slow
def test_sampled_tokens_keep_their_distribution(folder, similar):
    """A chi-squared test of the third token, which is drawn after a drafted one."""
    engine, prompt, temperature, draws = small_engine(folder, speculate=similar), ids(6), 0.7, 1000

    def chances(tokens):
        return scipy.special.softmax(
            np.float64(logits_of(folder, tokens)[-1, :LETTERS]) / temperature
        )

    expected = sum(
        p * q * chances([*prompt, a, b])
        for a, p in enumerate(chances(prompt))
        for b, q in enumerate(chances([*prompt, a]))
    )
    options = {"temperature": temperature, "max_new_tokens": 4, "ignore_eos": True, "n": 2}
    results = [
        r for seed in range(draws // 2) for r in engine.generate([prompt], seed=seed, **options)
    ]
    seen = collections.Counter(each.token_ids[2] for each in results)
    accepted, drafted = counts(engine)
    assert draws / 2 < accepted < drafted
    order = np.argsort(expected)  # Rare tokens share a bin.
    bins = np.minimum(np.cumsum(expected[order]) * 10, 9).astype(int)
    pair = ([seen[i] for i in order], expected[order] * draws)
    observed, wanted = (np.bincount(bins, each)[np.unique(bins)] for each in pair)
    assert scipy.stats.chisquare(observed, wanted).pvalue > 0.01


@pytest.mark.parametrize(
    ("tokens", "draft"),
    [
        ("abcdefgabc", "defg"),
        ("xababab", "abab"),
        ("abcdeab", None),
        ("abc", None),
        ("1234 abcX 5678 abcY 1234 abc", "X 56"),
    ],
)
def test_ngram_drafts(tokens, draft):
    sequence = Sequence(list(tokens), 99, 99)
    assert Ngrams().draft({sequence: None}, 4, None).get(sequence) == (draft and tuple(draft))


@pytest.mark.parametrize(("matched", "length"), [(3, 7), (8, 31), (30, 63)])
def test_a_longer_match_earns_a_longer_draft_even_past_an_unread_burst(matched, length):
    sequence = Sequence([*range(100), *range(matched)], 999, 999)
    assert Ngrams().draft({sequence: None}, 63, None)[sequence] == (
        *range(matched, matched + length),
    )
    sequence.length += 8
    assert Ngrams().can_draft(sequence) == (matched >= 12)
    assert Ngrams().draft({sequence: None}, 2, None)[sequence] == (matched + 8, matched + 9)


@pytest.mark.rotated
@pytest.mark.slow
@runs_attention
def test_a_draft_is_checked_on_the_kernels(folder):
    with pk.use_implementation(KERNEL):
        engine = small_engine(folder, "float16", cache_tokens=64, speculate=folder)
        [result] = engine.generate([prompt := ids(5)], max_new_tokens=5, ignore_eos=True)
    assert counts(engine)[0] > 0
    assert_greedy(folder, prompt, result, margin=0.05)


def test_another_vocabulary_is_refused(folder, tmp_path):
    other = shutil.copytree(folder, tmp_path / "other")
    edit_json(other / "tokenizer.json", lambda values: values["model"]["vocab"].update(a=2, b=1))
    with pytest.raises(SystemExit, match="another vocabulary: 2 tokens differ, such as 'a'"):
        generate.main([f"--model={folder}", f"--speculate={other}", "--prompt=a"])
