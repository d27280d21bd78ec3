"""Opens the parts of a FLUX.2-klein checkpoint, as diffusers lays them out."""

import dataclasses
from pathlib import Path

from flax import nnx
from jax.typing import DTypeLike

from models.checkpoint.read import resolve_dtype
from models.diffusion.autoencoder import PATCH, Autoencoder, AutoencoderConfig
from models.diffusion.denoiser import Denoiser, DenoiserConfig
from models.diffusion.schedule import Schedule
from models.diffusion.text_encoder import TAPS, TextEncoder
from models.diffusion.weights import Weights
from models.files import hub
from models.files.json_config import Settings
from models.nn.layers import Init
from models.quantization.plan import Plan

_INDEX = "model_index.json"
_CONFIGS = {
    "scheduler": "scheduler_config.json",
    "transformer": "config.json",
    "vae": "config.json",
    "text_encoder": "config.json",
    "tokenizer": "tokenizer.json",
}


@dataclasses.dataclass(frozen=True)
class Pipeline:
    text_encoder: TextEncoder
    denoiser: Denoiser
    autoencoder: Autoencoder
    schedule: Schedule
    is_distilled: bool  # A distilled model needs few steps, and takes no guidance.


def find(source: hub.Source) -> Path:
    """Returns the folder with all parts.

    Another pipeline is refused before its weights download.
    """
    if not (index := hub.config_file(source, _INDEX)).exists():
        raise FileNotFoundError(f"{source} has no {_INDEX}, so it is no pipeline of diffusers")
    settings = Settings.read(index)
    settings.get("_class_name", str)
    settings.require(_class_name="Flux2KleinPipeline")
    folder = hub.pipeline_folder(source)
    for part, name in _CONFIGS.items():
        if not (folder / part / name).exists():
            raise FileNotFoundError(f"{source} lacks its {part}: there is no {part}/{name}")
    return folder


def read(folder: Path, dtype: DTypeLike, quantize: str | None) -> Pipeline:
    """Reads the pipeline. Every part is checked before any weight is read."""

    def config(part: str, kind: str) -> Settings:
        settings = Settings.read(folder / part / _CONFIGS[part])
        settings.require(_class_name=kind)
        settings.refuse("quantization_config")
        return settings

    plan = Plan.parse(quantize)
    dtype = resolve_dtype(dtype)
    if plan.cache or plan.head:
        raise ValueError("a model that makes pictures has no cache and no head to quantize")
    is_distilled = Settings.read(folder / _INDEX).get("is_distilled", bool, False)
    schedule = Schedule.parse(config("scheduler", "FlowMatchEulerDiscreteScheduler"))
    sizes = DenoiserConfig.parse(config("transformer", "Flux2Transformer2DModel"))
    latent = AutoencoderConfig.parse(config("vae", "AutoencoderKLFlux2"))
    text = TextEncoder.open(folder / "text_encoder", dtype, plan.scheme is not None)
    for part, given, needed in (
        ("text_encoder", len(TAPS) * text.model.config.width, sizes.text_width),
        ("vae", PATCH**2 * latent.channels, sizes.channels),
    ):
        if given != needed:
            raise ValueError(
                f"{folder}: the {part} gives {given} channels, but the transformer takes {needed}"
            )
    outlines = nnx.eval_shape(
        lambda: (Denoiser(sizes, init := Init(dtype, nnx.Rngs(0))), Autoencoder(latent, init))
    )
    transformer, vae = map(Weights.open, (folder / "transformer", folder / "vae"), outlines)

    text_encoder = TextEncoder.read(text, plan.scheme)
    denoiser = transformer.read(plan.scheme)
    for model in text_encoder, denoiser:
        plan.set_up_layers(model)
    return Pipeline(text_encoder, denoiser, vae.read(), schedule, is_distilled)
