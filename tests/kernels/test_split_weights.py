"""Matmuls and the loss with weights that are split over simulated devices."""

import collections
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels as pk
from pallas_kernels import fallback
from pallas_kernels.loss import chunks
from pallas_kernels.loss.kernel import Tiled
from pallas_kernels.loss.reference import ELSEWHERE, Options, capped
from pallas_kernels.promotion import standard_promotion
from pallas_kernels.target import as_gpu
from pallas_kernels.testing import with_gradients
from tests.kernels.test_sharding import assert_close, on_one_device
from tests.support import TARGET, normals

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs simulated devices")
P = jax.P
ROWS, COLUMNS, INNER, WHOLE = P("data"), P(None, "model"), P("model"), P()
WIDE_ROWS = P("data", None, "model")


@pytest.fixture(autouse=True)
def warnings_are_new():
    fallback.warn_once.cache_clear()


def grid(*shape):
    return jax.make_mesh(shape or (2, 2), ("data", "model"), devices=jax.devices("cpu"))


def arrays(*shapes):
    return [x / 4 for x in jax.device_get(normals(*shapes, dtype=jnp.float32))]


def collectives(function, operands, specs, devices=None):
    """Checks the results against one device's. Returns the elements that each collective gives."""
    with jax.set_mesh(devices or grid()):
        split = jax.device_put(list(operands), list(specs))
        compiled = jax.jit(function).lower(*split).compile()
    assert_close(compiled(*split), on_one_device(function, *operands), 1e-5)
    found = collections.Counter()
    pattern = r"= (.*?) (all-\w+|all-to-all|reduce-scatter|collective-\w+)\("
    for types, kind in re.findall(pattern, compiled.as_text()):
        shapes = (re.findall(r"\d+", each) for each in re.findall(r"\[(.*?)\]", types))
        found[kind] += sum(np.prod(np.int64(shape)) for shape in shapes)
    return dict(found)


def with_all_gradients(function):
    def run(*operands):
        loss = lambda *xs: sum((y**2).sum() for y in jax.tree.leaves(function(*xs)))  # noqa: E731
        return function(*operands), jax.grad(loss, range(len(operands)))(*operands)

    return run


def test_a_block_needs_only_the_collectives_of_jnp_dot():
    def ours(x, gate, up, down, bias):
        return pk.matmul(pk.gated_matmul(x, gate, up), down, bias, residual=x)

    def plain(x, gate, up, down, bias):
        out = ROWS if jax.sharding.get_abstract_mesh().axis_names else None
        hidden = jax.nn.silu(x @ gate) * (x @ up)
        return jnp.dot(hidden, down, out_sharding=out) + bias[None, None] + x

    operands = arrays((4, 3, 8), (8, 32), (8, 32), (32, 8), (8,))
    specs = ROWS, COLUMNS, COLUMNS, INNER, WHOLE
    assert collectives(ours, operands, specs) == {"all-reduce": 2 * 3 * 8}
    mine, theirs = (collectives(with_all_gradients(f), operands, specs) for f in (ours, plain))
    assert mine.keys() == {"all-reduce"} and mine["all-reduce"] <= theirs["all-reduce"]


@pytest.mark.sample(2)
@pytest.mark.parametrize("transpose_b", [False, True])
@pytest.mark.parametrize("by_columns", [False, True])
def test_every_epilogue(by_columns, transpose_b):
    def layer(x, w, bias, residual, gate):
        options = {"transpose_b": transpose_b, "gate": gate}
        return pk.matmul(x, w, bias, "gelu", residual, **options)

    operands = arrays((4, 3, 8), (6, 8) if transpose_b else (8, 6), (6,), (4, 3, 6), (6,))
    of_weight = COLUMNS if by_columns != transpose_b else INNER
    specs = ROWS, of_weight, INNER, WIDE_ROWS, INNER
    specs = specs if by_columns else (WIDE_ROWS, of_weight, WHOLE, ROWS, WHOLE)
    assert collectives(with_all_gradients(layer), operands, specs).keys() == {"all-reduce"}


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("shapes", "specs", "options"),
    [
        ([(4, 6, 8), (4, 8, 2)], [WHOLE, WIDE_ROWS], {}),
        ([(8, 6), (8, 4)], [P("model", "data"), INNER], {"transpose_a": True}),
        ([(1, 6, 8), (8, 4)], [P(None, "data"), COLUMNS], {}),
        ([(6, 8), (8, 4)], [WHOLE, P("data", "model")], {}),
        ([(6, 8), (8, 4)], [WHOLE, P(None, ("data", "model"))], {}),
    ],
)
def test_other_axes(shapes, specs, options):
    function = functools.partial(pk.matmul, **options)
    assert collectives(function, arrays(*shapes), specs).keys() <= {"all-reduce"}
    collectives(with_all_gradients(function), arrays(*shapes), specs)


@pytest.mark.sample(1)
@pytest.mark.parametrize("of_weights", [COLUMNS, INNER])
def test_a_norm_and_the_rows_that_are_kept(of_weights):
    def layer(x, gate, up, scale):
        return pk.gated_matmul(x, gate, up, norm=(scale, 1e-5), keep=True)

    operands = arrays((4, 3, 8), (8, 6), (8, 6), (8,))
    collectives(with_all_gradients(layer), operands, (ROWS, of_weights, of_weights, WHOLE))


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    "specs", [(COLUMNS, COLUMNS), (COLUMNS, WHOLE), (INNER, INNER)], ids=["heads", "q", "k"]
)
def test_attentions_projections(specs):
    def project(x, wq, wk, bias):
        rope = pk.rope_tables(np.arange(3), 4)
        return pk.qkv_projection(x, [wq, wk, -wk], 4, [bias, None, None], rope)

    operands = arrays((4, 3, 6), (6, 16), (6, 8), (16,))
    specs = ROWS, *specs, INNER if specs[0] == COLUMNS else WHOLE
    assert collectives(project, operands, specs).keys() <= {"all-reduce"}
    collectives(with_all_gradients(project), operands, specs)


@pytest.mark.sample(2)
@pytest.mark.parametrize("scheme", [(4, 32), (8, None), ("fp8", 64)], ids=str)
@pytest.mark.parametrize("of_weight", [COLUMNS, INNER])
def test_quantized_weights(of_weight, scheme):
    def layer(x, w):
        packed = pk.quantize(w, *scheme)
        both = pk.quant_matmul(x, packed, activation="relu"), pk.gated_matmul(x, packed, packed)
        return both, jax.grad(lambda x: pk.quant_matmul(x, packed).var())(x)

    specs = ROWS if of_weight == COLUMNS else WIDE_ROWS, of_weight
    assert collectives(layer, arrays((4, 3, 128), (128, 6)), specs).keys() == {"all-reduce"}


def test_quantized_rows_and_weights_with_a_split_k():
    def layer(x, w):
        return pk.quant_matmul(pk.quantize(x, 8, 32, axis=-1), pk.quantize(w, 4, 32))

    found = collectives(layer, arrays((4, 3, 128), (128, 6)), (WIDE_ROWS, INNER))
    assert found == {"all-reduce": 2 * 3 * 6}


def test_weights_that_are_split_as_the_batch_are_gathered_without_a_warning():
    found = collectives(pk.matmul, arrays((4, 8), (8, 6)), (ROWS, P("data", "model")))
    assert found == {"all-gather": 8 * 3}


def test_outside_jit_and_on_an_axis_of_one_device():
    x, w = arrays((1, 3, 8), (8, 4))
    for spec in COLUMNS, INNER:
        split = jax.device_put(
            (x, w), tuple(jax.NamedSharding(grid(1, 4), s) for s in (ROWS, spec))
        )
        assert_close(pk.matmul(*split, activation="relu"), np.maximum(x @ w, 0), 1e-6)


def test_an_activation_keeps_any_split():
    function = with_all_gradients(pk.swiglu)
    assert not collectives(function, arrays((4, 3, 8), (4, 3, 8)), (WIDE_ROWS, WIDE_ROWS))


@pytest.mark.parametrize(
    ("function", "specs", "message"),
    [
        (pk.matmul, (COLUMNS, WHOLE), "matmul gathers a "),
        (lambda x, w: pk.qkv_projection(x[None], [w] * 3, 8), (WHOLE, COLUMNS), "whole heads"),
        (lambda x, w: pk.linear_cross_entropy(x, w, [0] * 8), (WHOLE, INNER), "gathers w "),
        (lambda x, _: pk.softmax(x), (COLUMNS, WHOLE), r"softmax gathers f32\[8,8@model\]"),
        (lambda x, _: pk.swiglu(x), (COLUMNS, WHOLE), "Give gate and up apart"),
    ],
)
def test_a_split_that_is_not_honoured_is_named(function, specs, message):
    with pytest.warns(pk.FallbackWarning, match=message):
        assert "all-gather" in collectives(function, arrays((8, 8), (8, 8)), specs)


LOSSES = [{}, {"softcap": 3.0, "z_loss": 0.1, "label_smoothing": 0.2}]


@pytest.mark.parametrize("options", LOSSES)
def test_the_loss_with_a_split_vocabulary(options):
    labels = np.int32([[0, 9, -100], [4, 5, 1]] * 2)

    def loss(x, w):
        return pk.linear_cross_entropy(x, w, labels, transpose_w=True, **options)

    operands = arrays((4, 3, 8), (10, 8))
    assert collectives(loss, operands, (ROWS, INNER)).keys() == {"all-reduce"}
    found = collectives(jax.value_and_grad(loss, (0, 1)), operands, (ROWS, INNER))
    assert found.keys() == {"all-reduce"}


@pytest.mark.sample(1)
@pytest.mark.parametrize("options", LOSSES[::-1])
def test_the_backward_kernels_on_each_share(options, monkeypatch):
    """The simulator takes one device, so the shares go in turn."""
    monkeypatch.setattr(Options, "shares", 2)
    x, w, cotangent = normals((9, 64), (140, 64), (9,))
    x, cotangent = x / 4, np.float32(cotangent)
    labels = np.int32([0, 69, 70, 139, -100, 5, 100, 71, 3])
    terms = options.get("softcap"), options.get("z_loss", 0.0), options.get("label_smoothing", 0.0)
    static = {"options": Options(True, *terms, split="model"), "target": TARGET}
    lse = jax.nn.logsumexp(capped(np.float32(x) @ np.float32(w).T, terms[0]), axis=1)

    @standard_promotion()
    def on_share(first):
        is_own = (labels < 0) | (labels // 70 == first // 70)
        own = np.where(is_own, labels - first, ELSEWHERE)
        return chunks.losses_backward((x, w[first : first + 70], own, lse), cotangent / 2, **static)

    d_xs, d_ws, _ = zip(*map(on_share, (0, 70)), strict=True)
    whole = functools.partial(
        pk.linear_cross_entropy, labels=labels, transpose_w=True, reduction="none", **options
    )
    _, expected = with_gradients(whole)(cotangent, np.float32(x), np.float32(w))
    assert_close((np.float32(d_xs).sum(axis=0), np.concatenate(d_ws)), expected, 1e-2)


def test_the_custom_gradient_of_the_loss_on_a_mesh(monkeypatch):
    """XLA stands for each kernel, so that the code around them runs on several devices."""

    def one_tile(x, w, labels, vocabulary, options, target, floors=None, offsets=None):
        logits = jnp.matmul(x, w, preferred_element_type=jnp.float32)
        peaks = logits.max(axis=1) if floors is None else floors
        values = jnp.exp(logits - peaks[:, None])
        picked = (logits * (labels[:, None] == jnp.arange(vocabulary))).sum(axis=1)
        statistics = peaks[None], values.sum(axis=1)[None], picked[None]
        if floors is None:
            return Tiled(vocabulary, *statistics, logits.sum(axis=1)[None], None)
        return Tiled(vocabulary, *statistics, None, (values - offsets[:, None]).astype(x.dtype))

    def product(left, right, target, transposed=False, plus=None, dtype=None):
        a, b = (each.stored.mT if each.transposed else each.stored for each in (left, right))
        return jnp.matmul(a, b, preferred_element_type=dtype)

    monkeypatch.setattr(chunks, "softmax_by_tile", one_tile)
    monkeypatch.setattr(chunks, "product", product)
    monkeypatch.setattr(chunks, "rescaled", lambda values, *_: values)
    x, w = jax.device_get(normals((4, 24), (24, 128)))
    labels = np.int32([0, 63, 64, -100])
    loss = functools.partial(pk.linear_cross_entropy, z_loss=0.01, label_smoothing=0.3)
    step = jax.value_and_grad(loss, (0, 1))
    with jax.set_mesh(grid()), pk.use_implementation("interpret"):
        split = jax.device_put([x, w], [ROWS, COLUMNS])
        results = jax.jit(step)(*split, labels)
    assert_close(results, on_one_device(step, np.float32(x), np.float32(w), labels), 2e-2)


@pytest.mark.slow
def test_the_kernels_lower_for_each_share():
    with as_gpu(9.0):
        gpu = jax.sharding.get_abstract_mesh().abstract_device
    devices = grid().abstract_mesh.update(abstract_device=gpu)

    def loss(x, up, down, head):
        hidden, x = pk.gated_matmul(x, up, up, norm=(jnp.ones(256, x.dtype), 1e-5), keep=True)
        x = pk.matmul(hidden, down, residual=x)
        return pk.linear_cross_entropy(x, head, jnp.zeros((2, 128), int))

    shapes = (2, 128, 256), (256, 1024), (1024, 256), (256, 5000)
    operands = [
        jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=jax.NamedSharding(devices, spec))
        for shape, spec in zip(shapes, (ROWS, COLUMNS, INNER, COLUMNS), strict=True)
    ]
    with jax.sharding.use_abstract_mesh(devices), pk.explain() as choices:
        traced = jax.jit(jax.grad(loss, (0, 1, 2, 3))).trace(*operands)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert {choice.implementation for choice in choices} == {"pallas"}
    assert [choice.operands.split(", ", 3)[-1] for choice in choices] == [
        *("w bfloat16[256, 512]", "b bfloat16[512, 256]", "w bfloat16[256, 2500]")
    ]
    assert "linear_softmax" in text and "all_gather" not in text
