"""The towers at their true widths, lowered for an absent GPU. See also infer/test_pictures.py."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import pallas_kernels as pk
from infer.engine.device.picture_table import TowerSizes
from models.checkpoint.read import fresh
from models.files.json_config import Settings
from models.nn.dropout import NO_DROPOUT
from models.nn.layers import Init
from models.text.layouts import PagedLayout
from models.text.pictures import PictureRules, PictureTokens
from models.towers import gemma3, gemma4, qwen
from models.towers.tower import Patches
from tests.support import lower_for_cuda
from tests.test_lowering import abstract, assert_only_kernels, one_layer

pytestmark = [pytest.mark.slow, pytest.mark.rotated]

SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16}
SIGLIP |= {"num_hidden_layers": 1, "image_size": 896, "patch_size": 14}
QWEN = {"size": {"shortest_edge": 2**16, "longest_edge": 2**24}}


def outline(build):
    return nnx.eval_shape(lambda: build(Init(jnp.bfloat16, nnx.Rngs(0))))


@pytest.mark.parametrize(
    ("family", "vision", "processing", "calls"),
    [
        (gemma3.gemma3, SIGLIP, {}, (256, 512)),
        (gemma4.gemma4, {"num_hidden_layers": 1, "use_clipped_linears": True}, {}, (280, 560)),
        (qwen.qwen3_5, {"depth": 1}, QWEN, (256, 512, 768, 1024, 1536, 2048, 4096, 8192, 16384)),
    ],
)
def test_a_tower_runs_on_the_kernels_in_a_few_shapes(family, vision, processing, calls):
    design = family(Settings({"vision_config": vision}, ""), Settings(processing, ""), 2560)
    merge = design.config.merge
    assert TowerSizes.of(design.rules, merge, is_cpu=False).calls == calls
    patches = Patches.empty(design.config, calls[1] * merge**2)
    both = jax.value_and_grad(lambda tower, patches: tower(patches).sum(dtype=jnp.float32))
    assert_only_kernels(both, outline(design.build), patches)


def test_views_see_ahead_on_the_kernels():
    kinds = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    model = outline(lambda init: fresh(Settings(one_layer("gemma-3-4b", kinds), ""), init))
    integers = (abstract(*shape, dtype=jnp.int32) for shape in ((2048, 3), (8, 2)))
    rules = PictureRules(256, 256, "all")
    pictures = PictureTokens(abstract(2048, dtype=bool), *integers, abstract(2048, 1, 2560), rules)

    def step(model, tokens, pictures):
        layout = PagedLayout.of_batch(model.config.paged_specs, 4, 1024, 512, 512)
        return model.extend(tokens[None], tokens, model.new_states(64), layout, pictures=pictures)

    assert_only_kernels(step, model, abstract(2048, dtype=jnp.int32), pictures)

    def loss(model, tokens, embeddings):
        pictures = PictureTokens(tokens > 9, None, None, embeddings, rules)
        return model.loss_and_routings(tokens, tokens, tokens, NO_DROPOUT, True, pictures)[0]

    rows = abstract(2, 2048, dtype=jnp.int32), abstract(2, 2048, 1, 2560)
    with pk.explain() as choices:  # Finding the sequences' ends is a `reduce_window`, in XLA.
        text = lower_for_cuda(jax.grad(loss, (0, 2)), model, *rows)
    assert {choice.implementation for choice in choices} == {"pallas"}
    assert "stablehlo.dot_general" not in text
