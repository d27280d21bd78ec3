"""PyTorch's int4 matmul, tinygemm, timed as `timing` does ours."""

import statistics

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.timing import PAST_L2, ROUNDS, RUNS, WARM_UPS


def microseconds(m: int, k: int, n: int, group_size: int) -> float:
    """With the best of its packings."""
    x = torch.randn(m, k, dtype=torch.bfloat16, device="cuda")
    tables = torch.randn(k // group_size, n, 2, dtype=torch.bfloat16, device="cuda")
    codes = torch.randint(256, (n, k // 2), dtype=torch.uint8, device="cuda")

    def time(inner_tiles: int) -> float:
        packed = torch._convert_weight_to_int4pack(codes, inner_tiles)
        copies = [(packed.clone(), tables.clone()) for _ in range(PAST_L2 // codes.nbytes + 1)]
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            for call in range(WARM_UPS + ROUNDS * RUNS):
                w, scales = copies[call % len(copies)]
                torch._weight_int4pack_mm(x, w, group_size, scales)
                torch.cuda.synchronize()
        kernels = [event.device_time for event in trace.events() if "tinygemm" in event.name]
        return statistics.median(kernels[WARM_UPS:])

    return min(map(time, (2, 4, 8)))
