"""The command `python -m infer.export`."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import pallas_kernels as pk
from configs.command import implementation, new_folder, note, plain_errors, track
from configs.parse import parse
from infer.engine.api import Engine
from infer.engine.decoder import Decoder
from infer.engine.sampling import COLDEST, Sampler
from models.text.cache import grow

FORMAT_VERSION = 1
_MOST_ROWS = 1024


@dataclasses.dataclass(frozen=True)
class Command:
    """Writes a model's prefill and decode steps with jax.export, with its weights and tokenizer.

    Args:
      model: A Hugging Face hub id, or a folder.
      out_dir: The folder to make. It must be new or empty.
      batch: How many prompts each call takes.
      context: The most tokens of a prompt and its continuation together. At most the model's.
      dtype: bfloat16, float16 or float32; auto suits the device.
      quantize: int8, int4 or fp8, to round the weights as they load.
      adapter: A LoRA adapter to put on the model: a hub id, or a folder.
      implementation: auto, pallas (the kernels, or an error), or xla for any CPU or NVIDIA GPU.
    """

    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct"
    out_dir: str = ""
    batch: int = 1
    context: int = 1024
    dtype: str = "auto"
    quantize: str | None = None
    adapter: str = ""
    implementation: str = "auto"

    def check(self) -> None:
        if not 1 <= self.batch <= _MOST_ROWS:
            raise ValueError(f"batch must be 1 to {_MOST_ROWS}, not {self.batch}")
        if self.context < 2:
            raise ValueError(f"context must be 2 or more, not {self.context}")
        if self.implementation.lower() == "interpret":
            raise ValueError("the simulator cannot be exported: use auto, pallas or xla")


def main(arguments: Sequence[str] | None = None) -> None:
    with plain_errors():
        command = parse(Command, "export", arguments)
        command.check()
        with new_folder(command.out_dir) as folder, implementation(command.implementation):
            _run(command, folder)


def _run(command: Command, folder: Path) -> None:
    device = jax.devices()[0]
    note(f"Exporting {command.model} on {device.device_kind}")
    engine = Engine.load(command.model, command.dtype, command.quantize, adapter=command.adapter)
    decoder, context = engine._decoder, min(command.context, engine._context)
    widths = sorted({min(decoder.padded_length(2**i), context) for i in range(32)})
    programs = _programs(decoder, command.batch, widths)

    with pk.explain() as choices:
        jax.eval_shape(programs["decode"][0], *programs["decode"][1])
    kernels = any(choice.implementation == "pallas" for choice in choices)
    here = jax.export.default_export_platform()
    platforms = [here] if kernels else sorted({"cpu", "cuda", here})
    for name, (function, operands) in track(programs.items(), "Lowering"):
        exported = jax.export.export(jax.jit(function), platforms=platforms)(*operands)
        (folder / f"{name}.jax").write_bytes(exported.serialize())

    np.savez(folder / "weights.npz", *decoder._weights)
    engine._tokenizer.write(folder)
    description = {
        "version": FORMAT_VERSION,
        "jax": jax.__version__,
        "platforms": platforms,
        "kernels_for": device.device_kind if kernels else None,
        "batch": command.batch,
        "context": context,
        "prompt_widths": widths,
        **engine._tokenizer.special_ids,
    }
    (folder / "export.json").write_text(json.dumps(description, indent=2) + "\n")
    note(f"It runs on {description['kernels_for'] or ' and '.join(platforms)}")


def _programs(
    decoder: Decoder, batch: int, widths: Sequence[int]
) -> dict[str, tuple[Callable[..., Any], tuple[Any, ...]]]:
    """Each with its operands. They take lists and dicts, since a reader has none of our classes."""
    weights, lengths = decoder._weights, np.ones(batch, np.int32)
    keys, one = np.zeros((batch, 2), np.uint32), np.float32(1)
    sampling = Sampler(keys, one, np.int32(1), one)._asdict()
    prompts = [jax.ShapeDtypeStruct((batch, width), np.int32) for width in widths]

    def start(weights: Any, tokens: Any, lengths: Any, sampling: Any) -> Any:
        state = decoder._prefill(weights, tokens, lengths, _any_sampler(sampling))
        return state._replace(cache=grow(state.cache, widths[-1]))

    state, structure = jax.tree.flatten(
        jax.eval_shape(start, weights, prompts[0], lengths, sampling)
    )

    def prefill(*operands: Any) -> tuple[list[jax.Array], jax.Array]:
        state = start(*operands)
        return jax.tree.leaves(state), state.tokens[None]

    def decode(weights: Any, state: Any, sampling: Any) -> tuple[list[jax.Array], jax.Array]:
        state = jax.tree.unflatten(structure, state)
        state, tokens = decoder._decode(weights, state, _any_sampler(sampling))
        return jax.tree.leaves(state), tokens

    return {
        **{f"prefill-{p.shape[1]}": (prefill, (weights, p, lengths, sampling)) for p in prompts},
        "decode": (decode, (weights, state, sampling)),
    }


def _any_sampler(sampling: dict[str, Any]) -> Any:
    """One program must serve every setting, so it chooses its kind of sampling as it runs."""
    greedy = Sampler(sampling["keys"], None, None, None)
    warm = sampling["temperature"] > COLDEST
    return lambda *operands: jax.lax.cond(
        warm, lambda: Sampler(**sampling)(*operands), lambda: greedy(*operands)
    )


if __name__ == "__main__":
    main()
