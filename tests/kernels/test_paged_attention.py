import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.attention.common import cascade
from pallas_kernels.attention.common.cache import DecodingRows
from pallas_kernels.promotion import standard_promotion
from tests.support import (
    KERNEL,
    assert_parity,
    full,
    hopper_only,
    normals,
    precise_xla,
    runs_attention,
    same_on_both_tiers,
)

FP8 = jnp.float8_e4m3fn


def paged(rows, padding, heads, kv_heads, head_dim, page_size=64, dtype=jnp.bfloat16):
    """Operands for rows of (queries, keys), with shuffled pages and NaN wherever nothing is stored.

    Also returns each row's keys and values, and the pages as they are once `new` is written.
    """
    q_lengths, kv_lengths = np.int32(rows).T
    counts = -(-kv_lengths // page_size)
    order = iter(np.random.default_rng(0).permutation(counts.sum() + 2))
    table = np.full((len(rows), counts.max() + 1), -7, np.int32)
    shape = 2, counts.sum() + 2, page_size, kv_heads, head_dim
    before, after = np.full(shape, np.nan, dtype), np.full(shape, np.nan, dtype)
    entries, new = [], []
    for row, (queries, keys) in enumerate(rows):
        table[row, : counts[row]] = [next(order) for _ in range(counts[row])]
        both = np.asarray(normals((2, keys, kv_heads, head_dim), dtype=dtype, seed=row)[0])
        page, offset = table[row, np.arange(keys) // page_size], np.arange(keys) % page_size
        old = max(keys - queries, 0)
        before[:, page[:old], offset[:old]], after[:, page, offset] = both[:, :old], both
        entries.append(both)
        new.append(both[:, old:] if keys else np.zeros((2, queries, *shape[3:]), dtype))
    new = np.concatenate([*new, np.full((2, padding, *shape[3:]), np.nan, dtype)], axis=1)
    [q] = normals((q_lengths.sum() + padding, heads, head_dim), dtype=dtype, seed=99)
    q = q.at[q_lengths.sum() :].set(jnp.nan)
    return (q, *jnp.asarray(before), table, kv_lengths, q_lengths, tuple(new)), entries, after


def step(q, k, v, table, kv_lengths, q_lengths, new, **options):
    out, *pages = pk.paged_attention(q, k, v, table, kv_lengths, q_lengths, new=new, **options)
    return out, [jnp.nan_to_num(each, nan=0.5) for each in pages if each is not None]


def assert_written(pages, expected):
    np.testing.assert_array_equal(np.float32(pages), np.nan_to_num(np.float32(expected), nan=0.5))


MIXED = [(1, 70), (131, 200), (0, 9), (1, 1), (3, 3)]
SERVING = [(1, 100 + 7 * i) for i in range(200)] + [(313, 313), (900, 3000), (2, 129)]


@pytest.mark.sample(1)
@runs_attention
@pytest.mark.parametrize(
    ("case", "window"),
    [
        ((MIXED, 5, 2, 1, 64), None),
        (([(70, 330), (1, 300)], 0, 2, 2, 96, 128, jnp.float16), 100),
        (([(5, 66)], 130, 1, 1, 256), None),
        (([(4, 258), (0, 9), (1, 70)], 2, 2, 1, 64), 200),
        full((MIXED, 200, 9, 3, 64), 50),
        full((SERVING, 77, 32, 8, 128), None),
        full((SERVING, 0, 32, 8, 64), 500),
        full(([(4096, 4096), (1, 30000)], 0, 8, 2, 128, 256), None),
    ],
    ids=lambda case: str(case[1:5] if isinstance(case, tuple) else case),
)
def test_prompts_chunks_and_decoding_rows_together(case, window):
    operands, _, after = paged(*case)
    out, pages = assert_parity(functools.partial(step, window=window), *operands)
    assert_written(pages, after)
    assert not np.float32(out[len(out) - case[1] :]).any()


@pytest.mark.sample(1)
@runs_attention
@pytest.mark.parametrize(
    ("lengths", "sizes", "window"),
    [
        ([333], (2, 1, 64), 150),
        ([0, 64, 65], (4, 2, 128), None),
        full([700], (32, 8, 64), None),
        full(list(range(2048, 0, -9)), (32, 8, 128), None),
    ],
    ids=lambda value: str(value)[:16],
)
def test_one_query_for_each_row(lengths, sizes, window):
    (*operands, _, new), _, after = paged([(1, length) for length in lengths], 0, *sizes)
    _, pages = assert_parity(functools.partial(step, window=window), *operands, None, new)
    assert_written(pages, after)


@pytest.mark.sample(1)
@hopper_only
@runs_attention
@pytest.mark.parametrize(
    ("case", "window"),
    [
        (([(70, 330), (1, 300)], 0, 2, 2, 96, 128, jnp.float16), 100),
        (([(1, 200), (5, 133)], 3, 2, 1, 64), None),
        (([(9, 66), (1, 3)], 0, 1, 1, 256), None),
        (([(5, 66)], 3, 2, 1, 128), None),
        full((MIXED, 0, 4, 2, 192), None),
        full((SERVING, 77, 32, 8, 128), None),
        full((SERVING, 0, 32, 8, 64), 500),
        full(([(1, 3000), (1, 64)], 0, 32, 8, 128), None),
    ],
    ids=lambda case: str(case[1:5] if isinstance(case, tuple) else case),
)
def test_pages_in_fp8(case, window):
    (q, *pages, table, kv_lengths, q_lengths, new), _, after = paged(*case)
    codes = [np.asarray(each).astype(FP8).view(np.uint8) for each in pages]

    def in_fp8(q, codes, new):  # As bytes, the pages stay fp8 for the float32 reference too.
        k, v = (jax.lax.bitcast_convert_type(each, FP8) for each in codes)
        lengths = kv_lengths, None if q_lengths.max() == 1 else q_lengths
        out, pages = step(q, k, v, table, *lengths, new, window=window)
        return out, [each.astype(q.dtype) for each in pages]

    assert_written(assert_parity(in_fp8, q, codes, new)[1], after.astype(FP8))


@pytest.mark.sample(1)
@hopper_only
@runs_attention
@pytest.mark.parametrize("implementation", [KERNEL, "xla"])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_fp8_pages_hold_every_code_exactly_and_saturate(dtype, implementation):
    values = np.arange(256, dtype=np.uint8).view(FP8).astype(np.float32).reshape(4, 1, 64)
    values[[1, 3], 0, 63] = 1000, -60_000  # In place of the NaNs.
    pages, new = jnp.zeros((4, 64, 1, 64), FP8), jnp.asarray(values, dtype)
    rows = np.arange(4)[:, None], np.ones(4, np.int32)
    out, *_ = pk.paged_attention(
        new * 0, pages, pages, *rows, new=(new, new), implementation=implementation
    )
    np.testing.assert_array_equal(np.float32(out), values.clip(-448, 448))


@pytest.mark.slow
@runs_attention
def test_rows_that_share_pages_and_write_nothing():
    (q, _, _, table, *_), _, after = paged([(9, 100)], 0, 1, 1, 64)
    lengths = np.int32([100, 64, 70]), np.int32([4, 1, 4])
    assert_parity(pk.paged_attention, q, *jnp.asarray(after), table[[0, 0, 0]], *lengths)


def sharing(rows, shared, *sizes):
    """Operands in which these rows of (queries, keys) start with `shared[row]` of row 0's pages."""
    q, k, v, table, *rest = paged(rows, 0, *sizes)[0]
    for row, count in enumerate(shared):
        table[row, :count] = table[0, :count]
    return q, k, v, table, *rest


AGENTS = [(1, 4100 + 61 * i) for i in range(40)]


@pytest.mark.sample(1)
@pytest.mark.filterwarnings("ignore:invalid value")  # In the rows of a tile that no head fills.
@hopper_only
@runs_attention
@pytest.mark.parametrize(
    ("rows", "shared", "sizes", "in_fp8"),
    [
        ([(1, 321), (7, 30), (1, 70), (1, 270), (1, 900)], [4, 0, 0, 4], (4, 2, 64), False),
        ([(1, 200), (1, 140), (1, 193)], [2, 2, 3], (3, 1, 96), True),
        ([(1, 200), (1, 270), (1, 9)], [3, 3], (1, 1, 64, 64), False),
        full(AGENTS, [62] * 37, (32, 8, 128), False),
        full(AGENTS, [62, 0] * 20, (28, 4, 128), True),
        full([*AGENTS, (500, 600), (1, 60_000)], [62] * 40, (8, 4, 256), False),
        full([*SERVING[:99], (1, 30_000), (1, 0)], [], (8, 8, 64, 128), False),
    ],
    ids=lambda value: "" if isinstance(value, list) else str(value),
)
def test_a_cascade(rows, shared, sizes, in_fp8, monkeypatch):
    monkeypatch.setattr(cascade, "_LEAST_KEYS", 128)
    q, k, v, table, kv_lengths, q_lengths, new = sharing(rows, shared, *sizes)
    codes = [np.asarray(each).astype(FP8).view(np.uint8) for each in (k, v)]
    lengths = kv_lengths, None if q_lengths.max() == 1 else q_lengths
    sinks = np.linspace(0, 6, sizes[0], dtype=np.float32)

    def attend(q, pages, new):
        if in_fp8:
            pages = [jax.lax.bitcast_convert_type(each, FP8) for each in pages]
        out, pages = step(q, *pages, table, *lengths, new, sinks=sinks, cascade=True)
        return out, [each.astype(q.dtype) for each in pages]

    assert_parity(attend, q, codes if in_fp8 else [k, v], new)


@same_on_both_tiers
def test_a_cascade_gives_each_row_exactly_its_own_keys():
    """For random tables, the parts that a row merges cover the pages that it skips."""
    pages = jax.ShapeDtypeStruct((9, 64, 8, 64), jnp.bfloat16)
    plan = jax.jit(standard_promotion()(lambda rows: cascade.plan(rows, pages, 8, 8, sms=132)))
    reads, shares = [], []
    for seed in range(60):
        random = np.random.default_rng(seed)
        table = np.arange(21 * 200, dtype=np.int32).reshape(21, 200)
        for row in range(21):
            count = random.choice([0, 3, 40, 90])
            table[row, :count] = table[random.integers(2), :count]
        lengths = np.int32(64 * 220 * random.random(21) ** random.choice([1, 9]))
        queries = random.choice([1, 1, 1, 1, 0, 5], 21)
        tokens = np.int32(np.where(queries == 1, queries.cumsum() - 1, -1))
        found = jax.device_get(plan(DecodingRows(lengths, table, tokens)))
        for row, (first, count) in enumerate(zip(found.first_part, found.parts, strict=True)):
            position = 0
            for part in range(first, first + count):
                assert found.start[part] == position
                position = found.end[part]
                assert found.token[part] + found.place[row] == tokens[row] >= 0
                assert 0 <= found.place[row] < 8
                assert (table[row] == table[found.row[part]])[: position // 64].all()
            assert position == found.skipped[row] < max(lengths[row], 1)
        reads.append((found.end - found.start)[found.token >= 0].sum())
        shares.append(found.skipped.sum())
    assert 0 < sum(reads) < sum(shares)

    table[:] = np.arange(21)[:, None] // 4  # Four samples of each prompt.
    found = plan(DecodingRows(np.full(21, 600, np.int32), table, np.arange(21, dtype=np.int32)))
    assert found.place.tolist() == [0, 1, 2, 3] * 5 + [0]


@pytest.mark.parametrize("rows", [full(70_000)])
def test_more_rows_than_a_grid_has_along_y_or_z(rows):
    q, pages = normals((rows, 2, 64), (rows, 64, 1, 64))
    lengths, table = np.arange(rows, dtype=np.int32) % 64 + 1, np.arange(rows)[:, None]
    assert_parity(pk.paged_attention, q, pages, -pages, table, lengths, np.ones_like(lengths))
    assert_parity(pk.decode_attention, q, pages, -pages, lengths)


@same_on_both_tiers
@pytest.mark.sample(1)
@pytest.mark.parametrize(("page_size", "window"), [(64, None), (5, 40)])
def test_the_reference_is_causal_attention_of_each_row(page_size, window):
    rows = [*MIXED, (40, 600)]
    operands, entries, after = paged(rows, 3, 4, 2, 8, page_size, jnp.float32)
    with precise_xla():
        out, pages = step(*operands, window=window)
        ends = np.cumsum([queries for queries, _ in rows])
        parts = zip(np.split(operands[0], ends), np.split(out, ends), entries, strict=False)
        for q, result, (k, v) in parts:
            expected = pk.flash_attention(q[None], k[None], v[None], causal=True, window=window)
            np.testing.assert_allclose(result, expected[0], atol=1e-5)
    assert_written(pages, after)
    assert not out[-3:].any()


@same_on_both_tiers
def test_the_reference_holds_no_array_of_queries_by_keys():
    q, pages = (jax.ShapeDtypeStruct(s, jnp.float32) for s in [(10_000, 2, 8), (160, 64, 1, 8)])
    table, lengths = np.zeros((64, 160), np.int32), np.zeros(64, np.int32)
    with pk.use_implementation("xla"):
        program = jax.jit(pk.paged_attention).lower(q, pages, pages, table, lengths, lengths)
    workspace = 2**25 * (jax.default_backend() == "gpu")  # XLA's, for its matmuls.
    assert program.compile().memory_analysis().temp_size_in_bytes < 10_000**2 / 10 + workspace


@same_on_both_tiers
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({0: jnp.ones((1, 4, 2, 8), jnp.bfloat16)}, r"q must be \[tokens"),
        ({3: np.zeros(3, np.int32)}, r"page_table must be \[rows, most_pages\]"),
        ({4: np.ones(1)}, "kv_lengths must be integers"),
        ({5: np.int32([1, 1])}, r"q_lengths must have shape \(1,\)"),
        ({5: None}, "4 rows, one for each query"),
    ],
)
def test_bad_arguments(change, message):
    operands = [change.get(i, x) for i, x in enumerate(paged([(4, 9)], 0, 2, 1, 8)[0])]
    with pytest.raises((TypeError, ValueError), match=message):
        step(*operands)
