"""Checks each case, times it beside its peers, and writes a table, JSON and plots."""

import argparse
import functools
import importlib.util
import sys
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import jax

if __name__ == "__main__":
    from pallas_kernels.shadowing import exit_if_hidden

    exit_if_hidden()

from benchmarks.harness import report
from benchmarks.harness.result import Result
from benchmarks.inference import (
    cache,
    embedding,
    experts,
    generation,
    loading,
    quantized_generation,
    speculation,
    startup,
    steps,
)
from benchmarks.ops import (
    delta_rule,
    gradients,
    grouped,
    paged,
    portable,
    quantized,
    scores,
    triton,
    vision,
    wide,
)
from benchmarks.ops import dense as kernels
from benchmarks.serving import offline, over_http, picture_chats, soak
from benchmarks.training import chat_lora, post_training, pretraining
from benchmarks.vision import classifiers, pictures
from pallas_kernels.target import capability, current_target
from pallas_kernels.tune.flags import StoreOnce

type _Cases = dict[str, Callable[[], Result]]

_PEER_MODULES = {
    "chat": "peft",
    "dpo": "trl",
    "grpo": "trl",
    "embed": "sentence_transformers",
    "triton": "jax_triton",
}


def main(arguments: Sequence[str] | None = None) -> None:
    # These come first, since their processes need the memory that this one will take.
    on_gpu: _Cases = dict(pretraining.cases()) | generation.cases() | offline.cases()
    on_gpu |= over_http.cases() | picture_chats.cases() | pictures.cases() | experts.cases()
    on_gpu |= {name: functools.partial(chat_lora.run, name) for name in chat_lora.CASES}
    on_gpu |= post_training.cases()
    on_gpu |= {name: functools.partial(cache.run, name) for name in cache.CASES} | steps.cases()
    on_gpu |= {name: functools.partial(startup.run, name) for name in startup.CASES}
    for name in quantized_generation.CASES:
        on_gpu[name] = functools.partial(quantized_generation.run, name)
    on_gpu |= {
        case.name: case.run for case in (*kernels.cases(), *paged.cases(), *gradients.cases())
    }
    on_gpu |= {case.name: case.run for case in quantized.cases()}
    on_gpu |= {case.name: case.run for case in scores.cases()}
    on_gpu |= {case.name: case.run for case in (*delta_rule.cases(), *wide.cases())}
    on_gpu |= {case.name: case.run for case in vision.cases()}
    on_gpu |= grouped.cases() | classifiers.cases() | portable.cases() | triton.cases()
    on_gpu[gradients.LOSS_MEMORY] = gradients.loss_memory
    cases = (
        embedding.cases()
        | on_gpu
        | {name: functools.partial(loading.run, name) for name in loading.CASES}
    )
    cases |= {soak.NAME: soak.run} | speculation.cases()
    groups = {name: name.split()[0] for name in cases}
    known = ", ".join(dict.fromkeys(groups.values()))

    parser = argparse.ArgumentParser("benchmarks", description=__doc__, allow_abbrev=False)
    parser.add_argument("names", nargs="*", type=str.lower, metavar="NAME", help=f"any of {known}")
    results = "benchmark-results/results.json"
    parser.add_argument("--json", action=StoreOnce, type=Path, default=results, metavar="FILE")
    options = parser.parse_args(arguments)
    if unknown := set(options.names) - set(groups.values()):
        sys.exit(f"error: there is no benchmark {', '.join(sorted(unknown))}; these exist: {known}")

    chosen = [name for name in cases if groups[name] in options.names or not options.names]

    def leave_out(unable: Collection[str], message: str) -> None:
        """Drops the cases that cannot run. That is an error only if the user named them."""
        if any(name in unable for name in chosen):
            if options.names:
                sys.exit(f"error: {message}")
            print(message, file=sys.stderr)
            chosen[:] = [name for name in chosen if name not in unable]

    def in_groups(*names: str) -> list[str]:
        return [name for name in cases if groups[name] in names]

    if (capability(device := jax.devices()[0]) or 0) < 8:
        kind = device.device_kind
        others = "`embed`, `load`, `soak` and `speculate`"
        leave_out(on_gpu, f"all but {others} need a GPU from Ampere on; this is a {kind}")
    if current_target().portable:
        reason = "`conv`, `tf32`, `cnn` and `imagine` need a Hopper GPU"
        leave_out(in_groups("conv", "tf32", "cnn", "imagine"), reason)
        both = [case.name for case in quantized.cases() if case.both] + [pretraining.FP8]
        both += [name for name in chosen if name.endswith((", fp8", ", fp8 pages"))]
        chosen[:] = [name for name in chosen if name not in both]
    if not importlib.util.find_spec("torch"):
        message = "`train`, `quant`, `scores`, `grouped` and `portable` need the bench extra"
        int4 = [case.name for case in quantized.cases() if case.has_tinygemm]
        leave_out((*in_groups("train", "scores", "grouped", "portable"), *int4), message)
    for group, module in _PEER_MODULES.items():
        if not importlib.util.find_spec(module):
            leave_out(in_groups(group), f"`{group}` needs {module}: install the bench extra")
    try:
        _run([cases[name] for name in chosen], options.json)
    except OSError as error:
        sys.exit(f"error: {error}")


def _run(cases: Sequence[Callable[[], Result]], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    print(report.TABLE_HEAD)
    results = []
    for case in cases:
        results.append(case())
        print(report.table_row(results[-1]), flush=True)
        report.save(results, path)  # A later failure then loses nothing.
    print(f"Wrote {path}, with plots beside it", file=sys.stderr)


if __name__ == "__main__":
    main()
