"""The noise levels at which flow matching takes its Euler steps."""

import dataclasses
import math

import numpy as np

from models.files.json_config import Settings

# The model's authors fitted the logarithm of the shift as lines in the picture's tokens, for two
# numbers of steps. Large pictures take the second line for any number.
_AT_10_STEPS = 8.73809524e-5, 1.89833333
_AT_200_STEPS = 1.6927e-4, 0.45666666
_LARGE = 4300


@dataclasses.dataclass(frozen=True)
class Schedule:
    full_time: int = 1000  # The denoiser's time at pure noise.
    fixed_shift: float | None = None  # Otherwise the shift follows the picture's size.

    @classmethod
    def parse(cls, settings: Settings) -> "Schedule":
        settings.refuse("invert_sigmas", "shift_terminal", "stochastic_sampling")
        settings.refuse(
            *(f"use_{kind}_sigmas" for kind in ("karras", "exponential", "beta", "flow"))
        )
        settings.require(time_shift_type="exponential")
        is_dynamic = settings.get("use_dynamic_shifting", bool, False)
        shift = None if is_dynamic else settings.positive("shift", float, 1.0)
        return cls(settings.positive("num_train_timesteps", int, 1000), shift)

    def levels(self, steps: int, tokens: int) -> np.ndarray:
        """Returns `steps + 1` noise levels from 1 to 0.

        A larger shift spends more steps on strong noise.
        """
        few, many = (np.polyval(line, tokens) for line in (_AT_10_STEPS, _AT_200_STEPS))
        exponent = many if tokens > _LARGE else few + (many - few) * (steps - 10) / 190
        shift = self.fixed_shift or math.exp(exponent)
        even = np.linspace(1, 0, steps + 1)
        return (shift * even / (1 + (shift - 1) * even)).astype(np.float32)
