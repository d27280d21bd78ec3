"""Gives vLLM's model random weights like ours. vLLM imports this in its own process."""

from typing import Any


class RandomWeights:
    """A mixin for vLLM's worker.

    Its dummy weights are so small that a router's bias would send all tokens to the same experts.
    """

    model_runner: Any

    def randomize_weights(self, norm_scale: float) -> None:
        for name, tensor in self.model_runner.get_model().state_dict().items():
            if not (tensor.ndim and tensor.is_floating_point()):
                continue
            if tensor.ndim > 1:
                tensor.normal_(0, 0.02)
            else:
                tensor.fill_(0 if name.endswith("bias") else norm_scale if "norm" in name else 1)
