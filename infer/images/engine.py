"""`ImageEngine`: generation from text to pictures."""

import dataclasses
import secrets
from collections.abc import Iterator, Sequence
from typing import Any, Self

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from PIL import Image

from infer.chat.encoder import ChatEncoder
from infer.engine.api import keep_compiled_programs
from infer.images import programs
from infer.images.job import MOST_REFERENCES, Job, reference_pixels
from infer.images.programs import Progress
from infer.text.tokenizer import Tokenizer
from models.diffusion import pipeline as parts
from models.diffusion.text_encoder import TOKENS
from models.files import hub

_SIDE = 1024
_DISTILLED_STEPS = 4
_STEPS = 50
_GUIDANCE = 4.0


class ImageEngine:
    """FLUX.2-klein with its tokenizer. Make one with `ImageEngine.load`."""

    def __init__(self, pipeline: parts.Pipeline, tokenizer: Tokenizer) -> None:
        self._pipeline = pipeline
        self._programs = programs.Programs(pipeline)
        self._chats = ChatEncoder(tokenizer)
        self._padding = _padding_id(tokenizer)

    @classmethod
    def load(
        cls, source: hub.Source, dtype: DTypeLike = "auto", quantize: str | None = None
    ) -> "ImageEngine":
        """Opens a hub id or a folder in diffusers' layout, and turns on JAX's compilation cache.

        A checkpoint that cannot be used raises ValueError or OSError.

        Args:
          dtype: as for `models.load`.
          quantize: "int8", "int4" or "fp8" rounds the blocks of the text encoder and of the
            denoiser as they are read. "+activations" after an 8-bit one rounds their inputs too.
        """
        keep_compiled_programs()
        folder = parts.find(source)
        tokenizer = Tokenizer.read(folder / "tokenizer", folder / "text_encoder")
        _padding_id(tokenizer)  # A bad tokenizer should cost no loading.
        return cls(parts.read(folder, dtype, quantize), tokenizer)

    def close(self) -> None:
        """Frees the weights, as dropping the engine does. No picture can follow."""
        vars(self).clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def generate(
        self,
        prompts: str | Sequence[str],
        *,
        height: int | None = None,
        width: int | None = None,
        steps: int | None = None,
        seed: int | None = None,
        guidance: float | None = None,
        image: Image.Image | Sequence[Image.Image] | None = None,
        noise: ArrayLike | None = None,
        progress: Progress = iter,
    ) -> list[Image.Image]:
        """Returns an RGB picture for each prompt. Its `info` holds the settings that made it.

        Args:
          height, width: multiples of 16, of up to 2048 × 2048 pixels together. By default those of
            the first `image`, or 1024.
          steps: by default 4 for a distilled model, and else 50.
          seed: of the first prompt; each further one takes the next. By default it is random.
          guidance: for a model that is not distilled; 4 by default. Above 1, it doubles the work.
          image: up to 8 references, which every prompt may edit or draw on.
          noise: `[prompts, channels, height / 16, width / 16]`, like diffusers' `latents`, in place
            of the seed's.
          progress: wraps each picture's range of steps, as `tqdm` does.
        """
        job = Job(height, width, steps, seed, guidance)
        return list(self.pictures(prompts, job, image, noise, progress))

    def pictures(
        self,
        prompts: str | Sequence[str],
        job: Job,
        image: Image.Image | Sequence[Image.Image] | None = None,
        noise: ArrayLike | None = None,
        progress: Progress = iter,
    ) -> Iterator[Image.Image]:
        """Yields the pictures of `generate` one at a time, after checking all arguments."""
        if not vars(self):
            raise ValueError("this engine is closed")
        multiple = self._pipeline.autoencoder.config.token_pixels
        prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        images: Any = [] if image is None else image
        images = images if isinstance(images, list | tuple) else [images]
        if len(images) > MOST_REFERENCES:
            raise ValueError(f"{len(images)} references exceed the limit of {MOST_REFERENCES}")
        pixels = [reference_pixels(each, multiple) for each in images]
        job.check(multiple)
        settled: Any = self._settled(job, pixels[0].shape[:2] if pixels else (_SIDE, _SIDE))
        settled.check(multiple)
        grid = settled.height // multiple, settled.width // multiple
        shape = *grid, self._pipeline.denoiser.config.channels
        given = None if noise is None else _checked_noise(noise, len(prompts), shape)
        encoded = [self._padded(prompt) for prompt in prompts]

        references = [self._programs.encode(each) for each in pixels]
        unguided = [self._programs.describe(*self._padded(""))] if settled.guidance > 1 else []
        for i, (prompt, ids) in enumerate(zip(prompts, encoded, strict=True)):
            own = dataclasses.replace(settled, seed=(settled.seed + i) % 2**32)
            texts = [self._programs.describe(*ids), *unguided]
            tokens = programs.noise(np.uint32(own.seed), shape) if given is None else given[i]
            tokens = self._programs.denoised(tokens, references, texts, own, progress)
            picture = self._decoded(tokens)
            picture.info.update(prompt=prompt, **dataclasses.asdict(own))
            if given is not None:
                del picture.info["seed"]
            yield picture

    def _settled(self, job: Job, size: tuple[int, ...]) -> Job:
        is_distilled = self._pipeline.is_distilled
        if is_distilled and job.guidance not in (None, 1):
            raise ValueError("this model is distilled, so it takes no guidance")
        return Job(
            int(job.height or size[0]),
            int(job.width or size[1]),
            int(job.steps or (_DISTILLED_STEPS if is_distilled else _STEPS)),
            secrets.randbits(32) if job.seed is None else int(job.seed),
            float(job.guidance or (1 if is_distilled else _GUIDANCE)),
        )

    def _padded(self, prompt: str) -> tuple[np.ndarray, np.int32]:
        if not isinstance(prompt, str):
            raise TypeError(f"a prompt must be a string, not {type(prompt).__name__}")
        messages = [{"role": "user", "content": prompt}]
        ids = self._chats.prompt(messages, TOKENS, None, {"enable_thinking": False}).ids
        if len(ids) > TOKENS:
            raise ValueError(
                f"a prompt takes {len(ids)} tokens with its template, and {TOKENS} fit"
            )
        return np.array(ids + [self._padding] * (TOKENS - len(ids)), np.int32), np.int32(len(ids))

    def _decoded(self, tokens: jax.Array) -> Image.Image:
        pixels, is_finite = jax.device_get(self._programs.decode(tokens))
        if not is_finite:
            raise FloatingPointError("the picture is not finite; float16 may need a wider dtype")
        return Image.fromarray(pixels)


def _padding_id(tokenizer: Tokenizer) -> int:
    if tokenizer.files:
        tokenizer.files.settings.require(padding_side="right")
    name = tokenizer.template_tokens.get("pad_token")
    if name is None or (token := tokenizer.backend.token_to_id(name)) is None:
        raise ValueError("the tokenizer has no pad_token")
    return token


def _checked_noise(noise: Any, count: int, shape: tuple[int, ...]) -> np.ndarray:
    """Returns the given noise with its channels last."""
    values = np.asarray(noise, np.float32)
    expected = count, shape[2], *shape[:2]
    if values.shape != expected or not np.isfinite(values).all():
        raise ValueError(f"noise must be finite and have shape {expected}, not {values.shape}")
    return values.transpose(0, 2, 3, 1)
