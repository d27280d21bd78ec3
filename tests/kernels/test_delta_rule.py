"""The gated delta rule, against its reference, and that against the rule token by token."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels.testing import with_gradients
from tests.support import KERNEL, assert_parity, full, normals, precise_xla

KINDS = "random", "repeated keys", "strong decay", "mixed decay"


def operands(batch, seq, key_heads, heads, dk, dv, kind="random", dtype=jnp.bfloat16):
    """Returns q, k, v, log_decay, beta and a state."""
    keys, scalars = (batch, seq, key_heads, dk), (batch, seq, heads)
    q, k, v = normals(keys, keys, (*scalars, dv), dtype=dtype)
    a, b, state = normals(scalars, scalars, (batch, heads, dk, dv), dtype=jnp.float32, seed=1)
    log_decay, beta = -0.05 * jnp.exp(a), jax.nn.sigmoid(b)
    if kind == "repeated keys":
        k = jnp.broadcast_to(k[:, :1], keys)
        log_decay, beta = log_decay * 1e-3, 1 - beta / 100
    elif kind == "strong decay":
        log_decay -= 50
    elif kind == "mixed decay":
        log_decay = jnp.where(a > 1, -50, log_decay)
    return q, k, v, log_decay, beta, state


def rule(q, k, v, log_decay, beta, state, **options):
    options |= {"normalize_qk": True, "initial_state": state, "return_state": True}
    return pk.gated_delta_rule(q, k, v, log_decay, beta, **options)


def token_by_token(q, k, v, log_decay, beta, state, segment_ids=None):
    def unit(x):
        x = x / jnp.sqrt((x * x).sum(axis=3, keepdims=True) + 1e-6)
        return jnp.repeat(x, v.shape[2] // x.shape[2], axis=2)

    def step(state, token):
        q, k, v, decay, beta = token
        state = state * decay[..., None, None]
        error = v - (k[..., None] * state).sum(axis=2)
        state = state + k[..., None] * (beta[..., None] * error)[:, :, None]
        return state, (q[..., None] * state).sum(axis=2) * q.shape[2] ** -0.5

    decay = jnp.exp(log_decay)
    if segment_ids is not None:
        opens = np.pad(np.diff(segment_ids) != 0, ((0, 0), (1, 0)))
        decay = jnp.where(opens[..., None], 0, decay)
    tokens = tuple(x.swapaxes(0, 1) for x in (unit(q), unit(k), v, decay, beta))
    state, out = jax.lax.scan(step, state, tokens)
    return out.swapaxes(0, 1), state


def documents(batch, seq):
    """Ids that come back, a document of one token, and one that opens a chunk."""
    return np.stack(
        [np.searchsorted([5 + i, 6 + i, 64, 150], range(seq), "right") % 2 for i in range(batch)]
    )


def assert_close(found, wanted, tolerance):
    for x, y in zip(*map(jax.tree.leaves, (found, wanted)), strict=True):
        atol = tolerance * float(np.abs(y).max())
        np.testing.assert_allclose(np.asarray(x, np.float32), y, atol=atol)


def assert_all_gradients(function, *given):
    """The gates' gradients are float32 sums of 16-bit products, and have a bound of their own."""
    both = with_gradients(function)
    cotangent = normals(given[2].shape, dtype=given[2].dtype, seed=7)[0], given[5][::-1] / 2

    def but_for_the_gates(*operands):
        results, gradients = both(*operands)
        return results, gradients[:3], gradients[5]

    assert_parity(but_for_the_gates, cotangent, *given)
    with pk.use_implementation(KERNEL):
        found = jax.jit(both)(cotangent, *given)[1][3:5]
    wide = jax.tree.map(lambda x: x.astype(jnp.float32), (cotangent, *given))
    with precise_xla():
        assert_close(found, jax.jit(both)(*wide)[1][3:5], 3 * float(jnp.finfo(given[2].dtype).eps))


@pytest.mark.sample(2)
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_the_reference_is_the_rule(kind, packed):
    given = operands(2, 157, 2, 4, 12, 20, kind, jnp.float32)
    ids = documents(2, 157) if packed else None
    cotangent = tuple(normals(given[2].shape, given[5].shape, dtype=jnp.float32, seed=2))
    with jax.default_matmul_precision("highest"):
        found, wanted = (
            jax.jit(with_gradients(functools.partial(each, segment_ids=ids)))(cotangent, *given)
            for each in (functools.partial(rule, implementation="xla"), token_by_token)
        )
    assert_close(found, wanted, 1e-3)


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("sizes", "kind", "dtype"),
    [
        ((1, 100, 1, 1, 32, 24), "repeated keys", "bfloat16"),
        ((1, 70, 1, 2, 16, 16), "mixed decay", "float16"),
        ((1, 129, 1, 1, 32, 32), "strong decay", "bfloat16"),
        ((1, 129, 1, 1, 32, 32), "repeated keys", "float16"),
        ((2, 65, 2, 2, 20, 9), "random", "bfloat16"),
        ((1, 1, 1, 1, 8, 8), "random", "bfloat16"),
        ((1, 127, 1, 2, 128, 128), "random", "bfloat16"),
        ((1, 313, 1, 1, 96, 72), "repeated keys", "bfloat16"),
        *(full((2, 4099, 16, 32, 128, 128), kind, "bfloat16") for kind in KINDS),
        full((5, 313, 8, 16, 128, 72), "random", "bfloat16"),
    ],
    ids=str,
)
def test_parity(sizes, kind, dtype):
    assert_all_gradients(rule, *operands(*sizes, kind, jnp.dtype(dtype)))


@pytest.mark.slow
def test_packed_documents_and_one_slot_of_shared_memory():
    given, ids = operands(2, 157, 1, 2, 16, 16), documents(2, 157)
    with pk.use_architecture("sm_86"):
        assert_all_gradients(functools.partial(rule, segment_ids=ids), *given)


@pytest.mark.parametrize("implementation", ["xla", pytest.param(KERNEL, marks=pytest.mark.slow)])
def test_editing_one_document_leaves_the_next_unchanged(implementation):
    given, ids = operands(1, 90, 1, 1, 16, 16), np.arange(90)[None] // 37
    edited = [x.at[:, :37].multiply(0.7) for x in given[:5]] + [-given[5]]
    run = jax.jit(functools.partial(rule, segment_ids=ids, implementation=implementation))
    (out, state), (other, other_state) = run(*given), run(*edited)
    assert (out[:, :37] != other[:, :37]).any()
    np.testing.assert_array_equal(out[:, 37:], other[:, 37:])
    np.testing.assert_array_equal(state, other_state)


def test_an_infinite_decay_forgets_all_and_has_finite_gradients():
    q, k, v, log_decay, beta, state = operands(1, 9, 1, 1, 8, 8, dtype=jnp.float32)
    given = q, k, v, log_decay.at[:, 4].set(-jnp.inf), beta, state
    plain = functools.partial(rule, implementation="xla")
    with jax.default_matmul_precision("highest"):
        found, wanted = (with_gradients(f)((v, state), *given) for f in (plain, token_by_token))
    assert_close(found, wanted, 1e-4)


def test_no_tokens_leave_the_state():
    given = operands(2, 0, 1, 2, 8, 16)
    out, state = rule(*given)
    assert out.shape == (2, 0, 2, 16)
    np.testing.assert_array_equal(state, given[5])


def test_memory_is_linear_in_the_length():
    def temporaries(seq):
        given = jax.eval_shape(lambda: operands(1, seq, 1, 2, 16, 16))
        both = with_gradients(functools.partial(rule, implementation="xla"))
        compiled = jax.jit(both).lower((given[2], given[5]), *given).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporaries(8192) < 4.4 * temporaries(2048)


# Decoding in place, from zeros and into another slot; an idle row; a prompt with a snapshot; a
# draft, which keeps the state of its first token; and one token that is also a snapshot.
ROWS = pk.StateRows(
    *map(
        np.array,
        (
            [0, -1, 1, 2, 3, 4, 5],
            [0, 6, 7, 2, 8, -1, 5],
            [1, 1, 1, 0, 139, 4, 1],
            [-1, -1, -1, 9, 10, 4, 11],
            [0, 0, 0, 1, 70, 1, 1],
        ),
    )
)


def cached(rows, q, k, v, log_decay, beta, states):
    return pk.cached_gated_delta_rule(q, k, v, log_decay, beta, states, rows, normalize_qk=True)


def step_operands(tokens, key_heads, heads, dk, dv, dtype=jnp.bfloat16):
    given = operands(1, tokens, key_heads, heads, dk, dv, dtype=dtype)
    return *(x[0] for x in given[:5]), *normals((13, heads, dv, dk), dtype=jnp.float32)


def test_the_cached_reference_is_the_rule():
    *given, states = step_operands(150, 1, 2, 8, 12, jnp.float32)
    states = states.at[6:].set(jnp.nan)
    with precise_xla():
        out, new = jax.jit(cached)(ROWS, *given, states)
    wanted_out, wanted, first = np.zeros(out.shape), np.array(states), 0
    for source, target, length, snapshot, cut in zip(*ROWS, strict=True):
        start = states[source][None].mT if source >= 0 else jnp.zeros_like(states[:1].mT)
        for slot, count in [(snapshot, cut), (target, length)] if length else []:
            result, state = token_by_token(*(x[None, first : first + count] for x in given), start)
            wanted_out[first : first + count] = result[0]
            if slot >= 0:
                wanted[slot] = state[0].mT
        first += length
    np.testing.assert_allclose(out, wanted_out, atol=1e-5)
    np.testing.assert_allclose(new, wanted, atol=1e-5)


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    "sizes", [(1, 1, 16, 8), (1, 2, 128, 72), full((16, 32, 128, 128))], ids=str
)
def test_cached_parity(sizes):
    *given, states = step_operands(150, *sizes)

    def with_unread_nan(*operands):
        out, states = cached(ROWS, *operands[:5], operands[5].at[6:].set(jnp.nan))
        return out, jnp.where(np.isin(np.arange(13), [9, 12])[:, None, None, None], 0, states)

    assert_parity(with_unread_nan, *given, states)


def test_decoding_alone():
    rows = pk.StateRows(np.array([2, -1, 99]), np.array([2, 0, -1]))
    assert_parity(functools.partial(cached, rows), *step_operands(3, 2, 4, 24, 40))


@pytest.mark.parametrize(
    ("index", "change", "message"),
    [
        (0, lambda q: q[0], r"q must be \[batch, seq"),
        (1, lambda k: k[..., :4], "k must have shape"),
        (2, lambda v: v.astype(jnp.float32), "share one floating-point dtype"),
        (3, lambda x: x[..., :1], "log_decay must have shape"),
        (5, lambda state: state.mT, "initial_state must have shape"),
    ],
)
def test_bad_operands(index, change, message):
    given = list(operands(1, 4, 2, 4, 8, 16))
    given[index] = change(given[index])
    with pytest.raises((ValueError, TypeError), match=message):
        rule(*given)
