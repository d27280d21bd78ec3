"""Lists and reads the tensors of a folder of safetensors files, one at a time."""

import dataclasses
from pathlib import Path

import numpy as np
import safetensors

from models.settings import Settings


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str

    def read(self) -> np.ndarray:
        with _open(self.file) as file:
            return file.get_tensor(self.name)


def list_tensors(folder: Path) -> list[StoredTensor]:
    tensors = []
    for path in _files(folder):
        with _open(path) as file:
            for name in file.offset_keys():
                header = file.get_slice(name)
                tensors.append(
                    StoredTensor(path, name, tuple(header.get_shape()), header.get_dtype())
                )
    return tensors


def _files(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if not index.exists():
        raise FileNotFoundError(
            f"{folder} has no {single.name} or {index.name}; pickled weights, such as "
            "pytorch_model.bin, are never loaded"
        )
    settings = Settings.read(index)
    names = sorted(set(map(str, settings.get("weight_map", dict).values())))
    for name in names:
        if Path(name).name != name or not (folder / name).is_file():
            raise settings.error(f"the shard {name} is not in this folder")
    return [folder / name for name in names]


def _open(path: Path) -> safetensors.safe_open:
    try:  # Mapped pages would count against the process's memory; read ones do not.
        return safetensors.safe_open(path, framework="numpy", backend="pread")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from None
