"""Lists, checks, reads and writes the tensors of safetensors files."""

import concurrent.futures
import dataclasses
import json
import math
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from models.files.json_config import Settings

FLOATS = "BF16", "F16", "F32", "F64"
SCALES = *FLOATS, "F8_E8M0"
_CRC_POLYNOMIAL = 0xEDB88320
# safetensors holds the GIL while it reads, and gives fp8 only to PyTorch.
_READ_BY_NUMPY: dict[str, Any] = {
    "BF16": jnp.bfloat16,
    "F16": "<f2",
    "F32": "<f4",
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E8M0": jnp.float8_e8m0fnu,
}


class Expected(NamedTuple):
    shape: tuple[int, ...] | None  # None allows any shape.
    dtypes: tuple[str, ...] = FLOATS
    optional: bool = False


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str
    start: int  # Its offset in the file.

    def read(self, is_bound: bool = False) -> np.ndarray:
        """Returns its values, which must be finite unless they are bounds."""
        if dtype := _READ_BY_NUMPY.get(self.dtype):
            values = np.fromfile(self.file, dtype, math.prod(self.shape), offset=self.start)
        else:
            with _open(self.file) as file:
                values = file.get_tensor(self.name)
        if self.dtype == "F8_E8M0":  # These are powers of two, on which nothing computes.
            values = values.astype(np.float32)
        if jnp.issubdtype(values.dtype, jnp.floating) and not (is_bound or _is_finite(values)):
            raise ValueError(f"{self.file}: {self.name} holds NaN or infinity")
        return values.reshape(self.shape)


def _is_finite(values: np.ndarray) -> bool:
    """Checks the largest value of each sign. It is found among integers, which is far faster."""
    words = (values.view(f"{kind}{values.itemsize}") for kind in "iu")
    return all(np.isfinite(np.array(each.max(initial=0)).view(values.dtype)) for each in words)


def checksum(stored: Mapping[str, StoredTensor]) -> int:
    """Returns the CRC-32 of the tensors end to end, in the order of their names."""

    def of_one(name: str) -> tuple[int, int]:
        content = stored[name].read().ravel().view(np.uint8)
        return zlib.crc32(content.data), len(content)

    total = 0
    with concurrent.futures.ThreadPoolExecutor(readers()) as pool:
        for own, length in pool.map(of_one, sorted(stored)):
            total = _shifted(total, length) ^ own
    return total


def _shifted(crc: int, length: int) -> int:
    """Returns what a CRC-32 adds to that of `length` more bytes: itself times x^(8 * length)."""

    def times(a: int, b: int) -> int:  # They are polynomials, with the highest bit for x^0.
        product = 0
        for bit in reversed(range(32)):
            product ^= b * (a >> bit & 1)
            b = b >> 1 ^ _CRC_POLYNOMIAL * (b & 1)
        return product

    power = 1 << 31 - 8
    for bit in range(length.bit_length()):
        crc = times(crc, power) if length >> bit & 1 else crc
        power = times(power, power)
    return crc


def readers() -> int:
    """Returns how many threads read tensors. One cannot keep a GPU's link busy.

    For a CPU, more would only take more memory.
    """
    return 1 if jax.default_backend() == "cpu" else 8


def write_tensors(path: Path, tensors: Mapping[str, Any], **metadata: str) -> None:
    arrays = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    path.touch()
    mode = path.stat().st_mode  # The library's own ignores the umask, and lets nobody else read.
    try:
        safetensors.numpy.save_file(arrays, path, {"format": "pt", **metadata})
    except safetensors.SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from None
    path.chmod(mode)


def list_tensors(folder: Path, name: str = "", stem: str = "model") -> list[StoredTensor]:
    """Lists a folder's tensors. `name` is the one file or the index, if config.json names it."""
    return [tensor for path in _files(folder, name, stem) for tensor in list_file(path)]


def list_file(path: Path) -> list[StoredTensor]:
    with _open(path) as checked, path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        entries = ((name, header[name]) for name in checked.offset_keys())
        return [
            StoredTensor(path, n, tuple(e["shape"]), e["dtype"], file.tell() + e["data_offsets"][0])
            for n, e in entries
        ]


def read_metadata(path: Path) -> dict[str, str]:
    with _open(path) as file:
        return file.metadata() or {}


def check_tensors(
    folder: Path, judge: str, stored: Mapping[str, StoredTensor], expected: Mapping[str, Expected]
) -> None:
    """Checks the names, shapes and dtypes. The messages say that `judge` expects them."""

    def some(names: Iterable[str]) -> str:
        first, *others = sorted(names)
        return f"{first} and {len(others)} more" if others else first

    if missing := {name for name, each in expected.items() if not each.optional} - stored.keys():
        raise ValueError(f"{folder}: the weights lack {some(missing)}")
    if extra := stored.keys() - expected.keys():
        raise ValueError(f"{folder}: {judge} has no place for the tensor {some(extra)}")
    for name, tensor in stored.items():
        where = f"{tensor.file}: {tensor.name}"
        shape, dtypes, _ = expected[name]
        if shape not in (None, tensor.shape) and (shape, math.prod(tensor.shape)) != ((1,), 1):
            raise ValueError(f"{where} has shape {tensor.shape}, but {judge} needs {shape}")
        if tensor.dtype not in dtypes:
            raise ValueError(f"{where} is stored as {tensor.dtype}, which is not supported")


def _files(folder: Path, name: str, stem: str) -> list[Path]:
    single = folder / f"{stem}.safetensors"
    index = folder / f"{stem}.safetensors.index.json"
    if name:
        if Path(name).name != name or not name.endswith(
            (".safetensors", ".safetensors.index.json")
        ):
            raise ValueError(f"{folder}: the name {name!r} is no safetensors file here")
        single = index = folder / name
    if single.exists() and single.suffix != ".json":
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
