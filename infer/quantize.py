"""The command `python -m infer.quantize`."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

if __name__ == "__main__":
    from pallas_kernels.shadowing import exit_if_hidden

    exit_if_hidden()

from configs.command import implementation, new_folder, note, plain_errors, track
from configs.parse import parse
from infer.data.reader import ChatReader, looks_like_chats
from infer.engine.api import keep_compiled_programs
from infer.text.files import Reader
from infer.text.tokenizer import Tokenizer
from models.calibration import calibrate
from models.checkpoint.lora import has_adapter
from models.checkpoint.read import Checkpoint
from models.checkpoint.write import copy_tokenizer, save_quantized
from models.nn.experts import stacks
from models.nn.linear import linears
from models.quantization.plan import Plan
from models.quantization.scheme import Scheme

_WINDOW = 512
_MOST_TOKENS = 2**20


@dataclasses.dataclass(frozen=True)
class Command:
    """Saves a model with quantized weights, in the compressed-tensors format.

    Args:
      model: A Hugging Face hub id, or a folder.
      out_dir: The folder to make. It must be new or empty.
      quantize: int4, int8 or fp8. With +head after it, the head is quantized too.
      group_size: 32, 64 or 128 inputs share a scale. By default all do for int8 and fp8, and for
        int4 the most that divide the model's widths.
      zero_points: Give each group of integers a zero point too.
      calibration: A UTF-8 file of typical text, or of chats. With it, the model loses far less.
      calibration_tokens: How much of it to use, in windows spread over the file.
      dtype: For calibrating; auto suits the device.
      implementation: auto, pallas (the kernels, or an error), interpret or xla.
    """

    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct"
    out_dir: str = ""
    quantize: str = "int4"
    group_size: int | None = None
    zero_points: bool = False
    calibration: str = ""
    calibration_tokens: int = 16384
    dtype: str = "auto"
    implementation: str = "auto"

    def check(self) -> None:
        if not 1 <= self.calibration_tokens <= _MOST_TOKENS:
            raise ValueError(
                f"calibration_tokens must be 1 to {_MOST_TOKENS}, not {self.calibration_tokens}"
            )
        if has_adapter(self.model):
            raise ValueError(f"{self.model} holds an adapter: quantize the model that it is for")


def main(arguments: Sequence[str] | None = None) -> None:
    with plain_errors():
        command = parse(Command, "quantize", arguments)
        command.check()
        plan = Plan.parse(command.quantize)
        if plan.activations or plan.cache:
            raise ValueError("activations and cache are not stored: give them when the model loads")
        scheme = Scheme(
            plan.weights or command.quantize, command.group_size, not command.zero_points
        )
        with new_folder(command.out_dir) as folder, implementation(command.implementation):
            _run(command, scheme, plan.head, folder)


def _run(command: Command, scheme: Scheme, head: bool, folder: Path) -> None:
    note(f"Quantizing {command.model} on {jax.devices()[0].device_kind}")
    keep_compiled_programs()
    checkpoint = Checkpoint.open(command.model, command.dtype, True, head, with_drafting_head=True)
    scheme = scheme.settled((linears(checkpoint.model) | stacks(checkpoint.model)).values())
    if command.calibration:
        layers = calibrate(checkpoint, scheme, _windows(command, checkpoint))
        for _ in track(layers, "Calibrating", len(checkpoint.model.config.layers)):
            pass
    else:
        checkpoint.read(scheme)
    save_quantized(checkpoint, folder)
    copy_tokenizer([checkpoint.folder], folder)
    before = sum(file.stat().st_size for file in {t.file for t in checkpoint.stored.values()})
    after = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    groups = f"groups of {scheme.group_size}" if scheme.group_size else "a scale for each output"
    note(f"{scheme.name} with {groups}: {after / 2**20:,.1f} MiB, from {before / 2**20:,.1f} MiB")


def _windows(command: Command, checkpoint: Checkpoint) -> np.ndarray:
    model = checkpoint.model
    tokenizer = Tokenizer.read(checkpoint.folder)
    most = 64 * command.calibration_tokens
    if looks_like_chats(file := Path(command.calibration).expanduser()):
        chats = ChatReader(tokenizer, {}, model.context)
        tokens = np.array([i for each in chats.sequences([file], most) for i in each.ids], np.int32)
        chats.report()
        tokenizer.check_embedded(int(tokens.max(initial=0)), model.vocabulary)
    else:
        tokens = Reader(tokenizer).tokens(command.calibration, model.vocabulary, most)
    size = min(_WINDOW, model.context, command.calibration_tokens)
    if len(tokens) < size:
        raise ValueError(f"{command.calibration} has {len(tokens)} tokens; a window needs {size}")
    count = min(command.calibration_tokens, len(tokens)) // size
    note(f"Calibrating on {count} windows of {size} tokens")
    return tokens[np.linspace(0, len(tokens) - size, count, dtype=int)[:, None] + np.arange(size)]


if __name__ == "__main__":
    main()
