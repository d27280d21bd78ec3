"""What a multimodal checkpoint has besides its language model: towers, and a processor's files.

A model that is made from such a checkpoint is saved with copies of them.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from models.files import hub
from models.files.tensors import FLOATS, StoredTensor, list_file


class OtherParts(NamedTuple):
    config: Mapping[str, Any]  # All of config.json.
    prefix: str  # The names of the language model's tensors start with it.
    tensors: Mapping[str, np.ndarray]
    files: Mapping[str, bytes]

    def name_of(self, alone: str) -> str:
        """Returns the name that a tensor of a language model's own checkpoint has in this one."""
        if alone.startswith("model."):
            return self.prefix + alone.removeprefix("model.")
        has_its_head = self.prefix.endswith(".model.")  # As transformers 4 saved Gemma 3.
        return self.prefix.removesuffix("model.") + alone if has_its_head else alone

    def modules(self) -> list[str]:
        """Returns the names of the towers and the connectors, such as `vision_tower`."""
        return sorted({name.removeprefix("model.").partition(".")[0] for name in self.tensors})


@dataclasses.dataclass(frozen=True)
class StoredParts:
    """Other parts that are not read yet."""

    source: hub.Source
    config: Mapping[str, Any]
    prefix: str
    tensors: list[StoredTensor]

    @classmethod
    def find(
        cls,
        source: hub.Source,
        config: Mapping[str, Any],
        prefix: str,
        unused: Iterable[StoredTensor],
    ) -> "StoredParts | None":
        """Returns None if there are none, or if they are quantized, which we cannot describe."""
        tensors = [each for each in unused if not each.name.startswith(prefix)]
        if not tensors or any(each.dtype not in FLOATS for each in tensors):
            return None
        path = Path(source).expanduser()
        return cls(path.absolute() if path.is_dir() else source, config, prefix, tensors)

    def read(self) -> OtherParts:
        files_now = map(list_file, {each.file for each in self.tensors})
        if moved := set(self.tensors).difference(*files_now):
            raise ValueError(f"{moved.pop().file} has changed since the model was loaded")
        tensors = {each.name: each.read(is_bound=True) for each in self.tensors}
        folder = hub.folder(self.source, weights=False, processor=True)
        paths = [folder / name for name in (hub.PREPROCESSOR, *hub.PROCESSOR_FILES)]
        files = {path.name: path.read_bytes() for path in paths if path.exists()}
        return OtherParts(self.config, self.prefix, tensors, files)
