"""diffusers' FLUX.2-klein with random weights, compiled, with cuDNN's attention."""

from collections.abc import Callable
from typing import Any

import diffusers
import tokenizers
import torch
import transformers


def calls(
    denoiser: dict[str, Any], text_encoder: dict[str, Any], prompt: str, side: int, steps: int
) -> list[Callable[[], Any]]:
    """Returns calls that make the whole picture, and that take only its steps."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = transformers.Qwen2Tokenizer(vocab={c: i for i, c in enumerate(letters)}, merges=[])
    tokenizer.chat_template = "{{ messages[0].content }}"
    torch.set_default_dtype(torch.bfloat16)
    with torch.device("cuda"):
        parts = {
            "transformer": diffusers.Flux2Transformer2DModel(**denoiser),
            "vae": diffusers.AutoencoderKLFlux2().to(memory_format=torch.channels_last),
            "text_encoder": transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**text_encoder)),
        }
    torch.set_default_dtype(torch.float32)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    pipeline = diffusers.Flux2KleinPipeline(
        scheduler=scheduler, tokenizer=tokenizer, is_distilled=True, **parts
    )
    pipeline.set_progress_bar_config(disable=True)
    pipeline.transformer.set_attention_backend("_native_cudnn")
    pipeline.transformer.compile_repeated_blocks()
    pipeline.vae.decoder.compile()
    options = {"height": side, "width": side, "num_inference_steps": steps, "guidance_scale": 1.0}
    with torch.no_grad():
        text, _ = pipeline.encode_prompt(prompt)

    def denoise() -> None:
        pipeline(prompt_embeds=text, output_type="latent", **options)
        torch.cuda.synchronize()

    return [lambda: pipeline(prompt=prompt, **options), denoise]
