"""Times PyTorch's kernels: tinygemm, its attentions, and flash-linear-attention."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.profiler import ProfilerActivity, profile

from pallas_kernels.timing import PAST_L2, REST, ROUNDS, RUNS, WARM_UPS

normal = functools.partial(torch.randn, dtype=torch.bfloat16, device="cuda")
_causal = functools.partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True)
# FlexAttention's own tiles do not fit in shared memory at heads of 512.
_SMALL = {"fwd_BLOCK_M": 64, "fwd_BLOCK_N": 32, "fwd_num_stages": 2, "fwd_num_warps": 8}
_SMALL |= {f"bwd_BLOCK_{name}": 32 for name in ("M1", "N1", "M2", "N2")}
_SMALL |= {"bwd_num_stages": 1, "bwd_num_warps": 8}


def int4(m: int, k: int, n: int, group_size: int) -> float:
    """Returns tinygemm's microseconds with the best of its packings."""
    x = normal(m, k)
    tables = normal(k // group_size, n, 2)
    codes = torch.randint(256, (n, k // 2), dtype=torch.uint8, device="cuda")
    return min(
        microseconds(
            lambda w, scales: torch._weight_int4pack_mm(x, w, group_size, scales),
            [torch._convert_weight_to_int4pack(codes, inner_tiles), tables],
        )
        for inner_tiles in (2, 4, 8)
    )


def attention(*shapes: tuple[int, ...]) -> float:
    """Times causal attention on q, k and v of such shapes.

    If a cotangent's shape comes first, the gradients are timed too.
    """
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return _time_attention(functools.partial(_causal, enable_gqa=True), shapes)


def wide_attention(*shapes: tuple[int, ...]) -> dict[str, float]:
    """Times as `attention` does, with the two kernels that take heads of 512."""
    _, seq, heads, _ = shapes[0]
    blocks = create_block_mask(lambda b, h, i, j: j <= i, None, None, seq, seq)
    compiled = torch.compile(flex_attention, dynamic=False)

    def efficient(q: torch.Tensor, *kv: torch.Tensor) -> torch.Tensor:
        return _causal(q, *(x.repeat_interleave(heads // x.shape[1], 1) for x in kv))

    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        times = {"memory-efficient SDPA": _time_attention(efficient, shapes)}
    flex = functools.partial(compiled, block_mask=blocks, enable_gqa=True, kernel_options=_SMALL)
    return times | {"FlexAttention": _time_attention(flex, shapes)}


def _time_attention(function: Callable[..., Any], shapes: Sequence[tuple[int, ...]]) -> float:
    def attend(*operands: torch.Tensor) -> Any:
        *cotangent, q, k, v = (x.detach().transpose(1, 2) for x in operands)
        inputs = [x.requires_grad_(bool(cotangent)) for x in (q, k, v)]
        out = function(*inputs)
        return torch.autograd.grad(out, inputs, cotangent) if cotangent else out

    return microseconds(attend, [normal(shape) for shape in shapes])


def flex(
    kind: str, backward: bool, q: tuple[int, ...], kv: tuple[int, ...], softcap: float, prefix: int
) -> float:
    """Times one of the cases of `ops.scores`, compiled, without making its block mask."""
    _, seq, heads, _ = q
    compiled = torch.compile(flex_attention, dynamic=False)
    slopes = 2 ** (-8 * torch.arange(1, heads + 1, device="cuda") / heads)
    biases = [normal(heads, seq, seq).requires_grad_(backward)] if kind == "bias" else []
    shared = prefix if kind == "prefix-LM" else 0
    blocks = create_block_mask(lambda b, h, i, j: (j <= i) | (j < shared), None, None, seq, seq)
    change = {
        "soft cap": lambda score, b, h, i, j: softcap * torch.tanh(score / softcap),
        "ALiBi": lambda score, b, h, i, j: score + slopes[h] * (j - i),
        "bias": lambda score, b, h, i, j: score + biases[0][h, i, j],
    }.get(kind)

    def attend(*operands: torch.Tensor) -> Any:
        cotangent, *inputs = (x.detach().transpose(1, 2) for x in operands)
        inputs = [x.requires_grad_(backward) for x in inputs]
        out = compiled(*inputs, change, blocks, enable_gqa=True)
        return torch.autograd.grad(out, inputs + biases, cotangent) if backward else out

    return microseconds(attend, [normal(shape) for shape in (q, q, kv, kv)])


def delta_rule(*shapes: tuple[int, ...]) -> float:
    """Times flash-linear-attention's forward pass on q, k, v, log-decays and betas."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule  # It is not among the extras.

    *qkv, first, second = map(normal, shapes)
    rule = functools.partial(chunk_gated_delta_rule, use_qk_l2norm_in_kernel=True)
    return microseconds(rule, [*qkv, -first.float().sigmoid() / 8, second.sigmoid()])


def microseconds(function: Callable[..., Any], operands: Sequence[torch.Tensor]) -> float:
    count = PAST_L2 // sum(x.nbytes for x in operands) + 1
    calls = WARM_UPS + RUNS
    copies = itertools.cycle([[x.clone() for x in operands] for _ in range(count)])
    function(*operands)
    times = []
    for _ in range(ROUNDS):
        time.sleep(REST)
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            for _ in range(calls):
                function(*next(copies))
                torch.cuda.synchronize()
        kernels = [e.device_time for e in trace.events() if e.device_type == DeviceType.CUDA]
        times += list(map(sum, itertools.batched(kernels, round(len(kernels) / calls))))[WARM_UPS:]
    return statistics.median(times)
