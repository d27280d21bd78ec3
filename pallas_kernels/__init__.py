"""GPU kernels in JAX Pallas. The names below are the whole public interface."""

import pkgutil

from pallas_kernels.activation.op import geglu, gelu, silu, swiglu
from pallas_kernels.activation.reference import Activation
from pallas_kernels.attention.cache_op import decode_attention, paged_attention
from pallas_kernels.attention.drop_in import dot_product_attention
from pallas_kernels.attention.op import flash_attention
from pallas_kernels.causal_conv.op import cached_causal_conv1d, causal_conv1d
from pallas_kernels.conv.op import conv2d
from pallas_kernels.delta_rule.op import cached_gated_delta_rule, gated_delta_rule
from pallas_kernels.dispatch import (
    Choice,
    Implementation,
    explain,
    use_implementation,
)
from pallas_kernels.embedding import embedding
from pallas_kernels.experts.op import choose_experts, expert_mlp
from pallas_kernels.fallback import FallbackWarning
from pallas_kernels.group_norm.op import group_norm
from pallas_kernels.grouped.op import grouped_matmul
from pallas_kernels.loss.op import linear_cross_entropy
from pallas_kernels.matmul.op import gated_matmul, matmul, qkv_projection, quant_matmul
from pallas_kernels.norm.op import layer_norm, rms_norm
from pallas_kernels.norm.qk import rotate_qk
from pallas_kernels.pool.op import avg_pool, max_pool
from pallas_kernels.quant.op import dequantize, quantize
from pallas_kernels.quant.quantized import Quantized
from pallas_kernels.rope import Rope, apply_rope, rope_tables
from pallas_kernels.sampling.op import sample
from pallas_kernels.softmax.op import cross_entropy, log_softmax, softmax
from pallas_kernels.state_rows import StateRows
from pallas_kernels.target import use_architecture

# A user's own folder of this name, with no `__init__.py`, stays importable.
__path__ = pkgutil.extend_path(__path__, __name__)

__all__ = [
    "Activation",
    "Choice",
    "FallbackWarning",
    "Implementation",
    "Quantized",
    "Rope",
    "StateRows",
    "apply_rope",
    "avg_pool",
    "cached_causal_conv1d",
    "cached_gated_delta_rule",
    "causal_conv1d",
    "choose_experts",
    "conv2d",
    "cross_entropy",
    "decode_attention",
    "dequantize",
    "dot_product_attention",
    "embedding",
    "expert_mlp",
    "explain",
    "flash_attention",
    "gated_delta_rule",
    "gated_matmul",
    "geglu",
    "gelu",
    "group_norm",
    "grouped_matmul",
    "layer_norm",
    "linear_cross_entropy",
    "log_softmax",
    "matmul",
    "max_pool",
    "paged_attention",
    "qkv_projection",
    "quant_matmul",
    "quantize",
    "rms_norm",
    "rope_tables",
    "rotate_qk",
    "sample",
    "silu",
    "softmax",
    "swiglu",
    "use_architecture",
    "use_implementation",
]
