"""`torch._grouped_mm`, alone and in a compiled layer of experts."""

import functools
from typing import Any

import torch

from benchmarks.peers.torch_kernels import microseconds, normal

type _Shapes = list[tuple[int, ...]]


def matmul(shapes: _Shapes, sizes: list[int], gradient: str) -> float:
    """Returns the microseconds with the better of the weights' two layouts."""
    ends = torch.tensor(sizes, device="cuda").cumsum(0).int()
    multiply = functools.partial(torch._grouped_mm, offs=ends)
    call = {
        "": lambda x, w, cotangent: multiply(x, w),
        "x": lambda x, w, cotangent: multiply(cotangent, w.mT),
        "w": lambda x, w, cotangent: multiply(x.T, cotangent),
    }[gradient]
    x, w, cotangent = map(normal, shapes)
    return min(microseconds(call, [x, each, cotangent]) for each in (w, w.mT.contiguous().mT))


def layer(shapes: _Shapes, bias: list[float], k: int) -> tuple[float, int]:
    """Returns the microseconds with all gradients, and the peak bytes beside the operands."""
    cotangent, x, *weights = map(normal, shapes)
    operands = [cotangent, x, *(w * w.shape[-1] ** -0.5 for w in weights)]
    offsets = torch.tensor(bias, device="cuda")
    experts = torch.arange(len(bias), device="cuda")

    @torch.compile(dynamic=False, fullgraph=True)
    def forward(x: Any, router: Any, gate_up: Any, down: Any) -> Any:
        logits, chosen = ((x @ router.T).float() + offsets).topk(k)
        ids, order = chosen.flatten().sort()
        ends = torch.searchsorted(ids, experts, right=True, out_int32=True)
        gate, up = torch._grouped_mm(x[order // k], gate_up.mT, ends).chunk(2, dim=1)
        rows = torch._grouped_mm(torch.nn.functional.silu(gate) * up, down.mT, ends)
        places = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device="cuda"))
        return (rows[places].view(len(x), k, -1) * logits.softmax(1)[..., None]).sum(1).to(x.dtype)

    def step(cotangent: Any, *inputs: Any) -> Any:
        leaves = [each.detach().requires_grad_() for each in inputs]
        return (result := forward(*leaves)), torch.autograd.grad(result, leaves, cotangent)

    time = microseconds(step, operands)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step(*operands)
    return time, torch.cuda.max_memory_allocated() - before
