"""How a layer declares the way in which devices may share its weights.

`models.parallel` reads these declarations, so it needs to know no layer by name.
"""

import math
from typing import Literal, NamedTuple

SMALLEST_GROUP = 32  # The fewest inputs that share a scale in a quantized weight.


class AxisRun(NamedTuple):
    """Consecutive inputs or outputs of one kind, such as the keys of a joined projection.

    Devices share out query heads evenly. They share out KV heads too, or copy them if there are
    fewer heads than devices. An MLP's hidden units are padded with zeros to whole groups.
    """

    kind: Literal["heads", "kv_heads", "hidden"]
    units: int
    unit_size: int = 1

    @property
    def size(self) -> int:
        return self.units * self.unit_size

    def share(self, devices: int) -> "AxisRun":
        """Returns the run that each of the devices holds."""
        multiple = SMALLEST_GROUP if self.kind == "hidden" else 1
        return self._replace(units=multiple * math.ceil(self.units / multiple / devices))

    def copies(self, devices: int) -> int:
        """Returns how many neighbouring devices hold the same share."""
        return math.ceil(devices / self.units) if self.kind == "kv_heads" else 1


def shared_heads(heads: int, kv_heads: int, devices: int) -> tuple[int, int]:
    """Returns each device's heads and KV heads, or raises a ValueError that says what fits."""
    fitting = [
        n
        for n in range(1, heads + 1)
        if heads % n == 0 and (kv_heads % n == 0 or n % kv_heads == 0)
    ]
    if devices not in fitting:
        raise ValueError(
            f"tensor_parallel {devices} cannot share out {heads} heads over {kv_heads} KV heads; "
            f"these can: {', '.join(map(str, fitting))}"
        )
    return heads // devices, math.ceil(kv_heads / devices)


class TensorSplit(NamedTuple):
    """The axis of a matmul that devices share, and the runs that it consists of.

    The first matmul of a residual branch splits its outputs. The last splits its inputs, so the
    devices must sum their results.
    """

    axis: Literal["inputs", "outputs"]
    runs: tuple[AxisRun, ...]

    @classmethod
    def inputs(cls, run: AxisRun) -> "TensorSplit":
        return cls("inputs", (run,))

    @classmethod
    def outputs(cls, *runs: AxisRun) -> "TensorSplit":
        return cls("outputs", runs)

    @property
    def size(self) -> int:
        return sum(run.size for run in self.runs)

    def share(self, devices: int) -> "TensorSplit":
        """Returns what each of the devices holds."""
        return self._replace(runs=tuple(run.share(devices) for run in self.runs))
