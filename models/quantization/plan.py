"""What `quantize` asks for: a scheme for the weights, and further parts, as in "fp8+cache"."""

import dataclasses

import jax.numpy as jnp
from flax import nnx

from models.nn.linear import linears
from models.quantization.scheme import Scheme
from models.text.base import LanguageModel
from pallas_kernels.presets import SCHEMES

_PARTS = "activations", "cache", "head"


@dataclasses.dataclass(frozen=True)
class Plan:
    weights: str | None = None  # A scheme's name, or "none". None leaves it to an adapter.
    activations: bool = False
    cache: bool = False
    head: bool = False

    @classmethod
    def parse(cls, text: str | None) -> "Plan":
        words = [word.strip() for word in str(text).lower().split("+")] if text else []
        schemes = [word for word in words if word not in _PARTS]
        if len(schemes) > 1 or not {*schemes} <= {*SCHEMES, "none"}:
            raise ValueError(
                f"quantize must be one of {', '.join(SCHEMES)}, not {text!r}; join any of "
                f"{', '.join(_PARTS)} to it with +"
            )
        return cls(schemes[0] if schemes else None, *(part in words for part in _PARTS))

    @property
    def scheme(self) -> Scheme | None:
        return Scheme.named(self.weights)

    def set_up(self, model: LanguageModel) -> None:
        """Turns on the parts that are rounded while the model runs. It has its weights already."""
        if self.cache:
            if not any(spec.takes_fp8 for spec in model.config.paged_specs):
                raise ValueError("this model's cache has no fp8 form: it needs heads of up to 256")
            model.cache_dtype = jnp.dtype(jnp.float8_e4m3fn)
        self.set_up_layers(model)
        if self.activations:
            head = model.head()[1]
            head.quantizes_inputs = head.has_8_bit_codes

    def set_up_layers(self, model: nnx.Module) -> None:
        if not self.activations:
            return
        layers = linears(model).values()
        suited = [layer for layer in layers if layer.has_8_bit_codes]
        if not suited or len(suited) < sum(layer.is_quantized for layer in layers):
            raise ValueError(
                "quantizing the activations needs linear layers in fp8, or in int8 with no zero "
                "points, as in fp8+activations"
            )
        for layer in suited:
            layer.quantizes_inputs = True
