"""The command `python -m infer.export`."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

if __name__ == "__main__":
    from pallas_kernels.shadowing import exit_if_hidden

    exit_if_hidden()

import pallas_kernels as pk
from configs.command import implementation, new_folder, note, plain_errors, track
from configs.parse import parse
from infer.engine.api import keep_compiled_programs
from infer.engine.device.sampling import Sampler
from infer.engine.options import COLDEST
from infer.text.tokenizer import Tokenizer
from models.loading import load_with_folders
from models.text.base import LanguageModel
from models.text.layouts import PagedLayout
from models.text.state import States, pages_for

FORMAT_VERSION = 1
_MOST_ROWS = 1024
_SHORTEST_PROMPT = 64

type _State = tuple[jax.Array, jax.Array, States]  # Each row's next token, and its position.


@dataclasses.dataclass(frozen=True)
class Command:
    """Writes a model's prefill and decode steps with jax.export, with its weights and tokenizer.

    Args:
      model: A Hugging Face hub id, or a folder.
      out_dir: The folder to make. It must be new or empty.
      batch: How many prompts each call takes.
      context: The most tokens of a prompt and its continuation together. At most the model's.
      dtype: bfloat16, float16 or float32; auto suits the device.
      quantize: int8, int4 or fp8, to round the weights as they load. Join activations, cache or
        head to it with +, or give those alone, to round them too.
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
    keep_compiled_programs()
    model, sources = load_with_folders(
        command.model, command.dtype, command.quantize, command.adapter
    )
    tokenizer = Tokenizer.read(*sources)
    context = min(command.context, model.context)
    most = min((rope.threshold or context for rope in model.config.ropes), default=context)
    if context > most:
        raise ValueError(
            f"this model's RoPE changes past {most} tokens: give at most that --context"
        )
    widths = sorted({min(_SHORTEST_PROMPT << i, context) for i in range(32)})
    programs = _programs(model, min(model.vocabulary, tokenizer.size), command.batch, widths)

    with pk.explain() as choices:
        jax.eval_shape(programs["decode"][0], *programs["decode"][1])
    kernels = any(choice.implementation == "pallas" for choice in choices)
    here = jax.export.default_export_platform()
    platforms = [here] if kernels else sorted({"cpu", "cuda", here})
    for name, (function, operands) in track(programs.items(), "Lowering"):
        exported = jax.export.export(jax.jit(function), platforms=platforms)(*operands)
        (folder / f"{name}.jax").write_bytes(exported.serialize())

    np.savez(folder / "weights.npz", *jax.tree.leaves(model))
    tokenizer.write(folder)
    description = {
        "version": FORMAT_VERSION,
        "jax": jax.__version__,
        "platforms": platforms,
        "kernels_for": device.device_kind if kernels else None,
        "batch": command.batch,
        "context": context,
        "prompt_widths": widths,
        **tokenizer.special_ids,
    }
    (folder / "export.json").write_text(json.dumps(description, indent=2) + "\n")
    note(f"It runs on {description['kernels_for'] or ' and '.join(platforms)}")


def _programs(
    model: LanguageModel, vocabulary: int, batch: int, widths: Sequence[int]
) -> dict[str, tuple[Callable[..., Any], tuple[Any, ...]]]:
    """Returns each program with its operands: lists and dicts, since a reader lacks our classes."""
    weights, structure = jax.tree.flatten(model)
    context = widths[-1]
    steps = 1 if jax.default_backend() == "cpu" else 16  # A call costs the host several GPU steps.

    def start(weights: Any, tokens: Any, lengths: Any, sampling: Any) -> _State:
        """Reads the prompts. The padding after each is cached too, and decoding overwrites it."""
        model = jax.tree.unflatten(structure, weights)
        width = tokens.shape[1]
        cache = model.new_states(batch * pages_for(context), batch)
        layout = PagedLayout.of_batch(
            model.config.paged_specs, batch, context, width, width, lengths
        )
        hidden, cache = model.extend(tokens, jnp.arange(width), cache, layout)
        logits = model.logits(hidden[jnp.arange(batch), lengths - 1])
        return _draw(logits[:, :vocabulary], lengths, sampling), lengths, cache

    def prefill(*operands: Any) -> tuple[list[jax.Array], jax.Array]:
        state = start(*operands)
        return jax.tree.leaves(state), state[0][None]

    def decode(weights: Any, state: Any, sampling: Any) -> tuple[list[jax.Array], jax.Array]:
        model = jax.tree.unflatten(structure, weights)

        def step(state: _State, _: None) -> tuple[_State, jax.Array]:
            tokens, positions, cache = state
            layout = PagedLayout.of_batch(model.config.paged_specs, batch, context, positions + 1)
            [hidden], cache = model.extend(tokens[None], positions, cache, layout)
            tokens = _draw(model.logits(hidden)[:, :vocabulary], positions + 1, sampling)
            return (tokens, positions + 1, cache), tokens

        state = jax.tree.unflatten(state_structure, state)
        state, tokens = jax.lax.scan(step, state, length=steps, unroll=steps == 1)
        return jax.tree.leaves(state), tokens

    lengths = np.ones(batch, np.int32)
    keys = np.zeros((batch, 2), np.uint32)
    one = np.float32(1)
    sampling = {"keys": keys, "temperature": one, "top_k": np.int32(1), "top_p": one}
    prompts = [jax.ShapeDtypeStruct((batch, width), np.int32) for width in widths]
    first_state = jax.eval_shape(start, weights, prompts[0], lengths, sampling)
    state, state_structure = jax.tree.flatten(first_state)
    return {
        **{f"prefill-{p.shape[1]}": (prefill, (weights, p, lengths, sampling)) for p in prompts},
        "decode": (decode, (weights, state, sampling)),
    }


def _draw(logits: jax.Array, positions: jax.Array, sampling: dict[str, Any]) -> jax.Array:
    """Draws tokens. One program serves every setting, so it chooses how to sample as it runs."""
    return jax.lax.cond(
        sampling["temperature"] > COLDEST,
        lambda: Sampler(**sampling).draw_filtered(logits, positions),
        lambda: logits.argmax(axis=1).astype(jnp.int32),
    )


if __name__ == "__main__":
    main()
