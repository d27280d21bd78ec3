"""DeepSeek-V3 and GLM-4.7-Flash: latent attention, and experts that are chosen by sigmoids."""

import dataclasses
import math
from collections.abc import Iterable

from models.files.json_config import Settings
from models.nn.experts import ExpertsSpec, Selection
from models.nn.mlp import MLPSpec
from models.text.config import DecoderConfig, FeedForwardSpec
from models.text.families import keys
from models.text.families.family import Family
from models.text.mixers.latent import LatentSpec
from models.text.rope import RopeConfig

_SHARED = {"n_shared_experts": 1, "kv_lora_rank": 512, "qk_rope_head_dim": 64}
_SHARED |= {"norm_topk_prob": True, "rope_interleave": True}
_DEEPSEEK = {
    **{"vocab_size": 129_280, "max_position_embeddings": 4096, "num_hidden_layers": 61},
    **{"hidden_size": 7168, "intermediate_size": 18_432, "moe_intermediate_size": 2048},
    **{"num_attention_heads": 128, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "v_head_dim": 128},
    **{"n_routed_experts": 256, "num_experts_per_tok": 8, "routed_scaling_factor": 2.5},
    **{"n_group": 8, "topk_group": 4, "first_k_dense_replace": 3},
}
_GLM = {
    **{"vocab_size": 154_880, "max_position_embeddings": 202_752, "num_hidden_layers": 47},
    **{"hidden_size": 2048, "intermediate_size": 10_240, "moe_intermediate_size": 1536},
    **{"num_attention_heads": 20, "q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256},
    **{"n_routed_experts": 64, "num_experts_per_tok": 4, "routed_scaling_factor": 1.8},
    "rms_norm_eps": 1e-5,
}
_OF_THE_HEAD = {
    "enorm": "embedding_norm",
    "hnorm": "hidden_norm",
    "eh_proj": "fc",
    "shared_head.norm": "norm",
}


def _latent(settings: Settings) -> LatentSpec:
    rope = keys.rope_settings(settings)
    rope.require(partial_rotary_factor=1.0)
    rotated, plain = (
        settings.positive(f"qk_{x}_head_dim", int, most=4096) for x in ("rope", "nope")
    )
    scale = (rotated + plain) ** -0.5
    if rope.values.get("factor") and (strength := rope.get("mscale_all_dim", float, 0)):
        scale *= (1 + 0.1 * strength * math.log(max(rope.positive("factor", float), 1))) ** 2
    return LatentSpec(
        heads=settings.positive("num_attention_heads", int),
        rank=settings.positive("kv_lora_rank", int, most=4096),
        key_dim=plain,
        value_dim=settings.positive("v_head_dim", int, most=4096),
        rope=RopeConfig.parse(rope, rotated, settings.positive("max_position_embeddings", int)),
        scale=scale,
        query_rank=keys.optional(settings, "q_lora_rank", int),
        interleaved=settings.get("rope_interleave", bool, False),
        bias=settings.get("attention_bias", bool, False),
    )


def _experts(settings: Settings) -> ExpertsSpec:
    settings.require(scoring_func="sigmoid", topk_method="noaux_tc")
    normalize = settings.get("norm_topk_prob", bool, False)
    spec = keys.experts(settings, "moe_intermediate_size", normalize=normalize)
    groups = settings.positive("n_group", int, 1)
    kept = settings.positive("topk_group", int, 1, most=groups)
    if spec.count % groups or spec.count < 2 * groups or kept * spec.count < groups * spec.chosen:
        raise settings.error(
            f"{kept} of {groups} equal groups of {spec.count} experts cannot give {spec.chosen}"
        )
    selection = Selection(groups, kept, settings.positive("routed_scaling_factor", float))
    width = settings.get("n_shared_experts", int, 0) * spec.width
    shared = MLPSpec(width, spec.activation) if width > 0 else None
    return dataclasses.replace(spec, selection=selection, shared=shared, gates_shared=False)


def _decoder(settings: Settings, sparse: Iterable[bool]) -> DecoderConfig:
    by_kind: dict[str, FeedForwardSpec] = {
        "dense": keys.mlp(settings),
        "sparse": _experts(settings),
    }
    mlps = keys.by_layer_type(settings, by_kind, sparse, "mlp_layer_types")
    return keys.decoder(settings, _latent(settings), mlps)


def _deepseek(settings: Settings) -> DecoderConfig:
    dense = settings.get("first_k_dense_replace", int, 0)
    return _decoder(settings, (i >= dense for i in keys.layers(settings)))


def _glm(settings: Settings) -> DecoderConfig:
    return _decoder(settings, (i > 0 for i in keys.layers(settings)))


def _with_its_head(family: Family, settings: Settings) -> Family:
    """The drafting head is stored as one more layer, with copies of the embedding and the head."""
    count = len(keys.layers(settings))
    own = {f"layers.{count}.{stored}": f"mtp.{name}" for stored, name in _OF_THE_HEAD.items()}
    renames = {**family.renames, **own, f"layers.{count}": "mtp.layers.0"}
    heads = settings.get("num_nextn_predict_layers", int, 1)
    unused = [family.unused, r".*\d\.(embed_tokens|shared_head\.head)\..*"]
    unused += [rf"(model\.)?layers\.{count + i}\..*" for i in range(1, min(heads, 16))]
    return dataclasses.replace(family, renames=renames, unused="|".join(unused))


DEEPSEEK_V3 = Family(
    _deepseek,
    _SHARED | _DEEPSEEK,
    {"gate": "router", "shared_experts": "shared_expert"},
    drafting_head=lambda config: config.layers[-1],
    tailor=_with_its_head,
)
GLM4_MOE_LITE = dataclasses.replace(DEEPSEEK_V3, parse=_glm, defaults=_SHARED | _GLM)
