"""The tiles that were fastest on a chip, which a matmul takes in place of its heuristic's."""

import contextlib
import contextvars
import dataclasses
import functools
import json
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

from pallas_kernels.matmul.problem import Problem
from pallas_kernels.quant.quantized import Quantized
from pallas_kernels.target import Target

FORMAT_VERSION = 1
VARIABLE = "PALLAS_KERNELS_TILES"
SHIPPED = Path(__file__).parent / "tables"


@dataclasses.dataclass(frozen=True)
class Request:
    """A matmul that asked for tiles."""

    kernel: str
    operands: tuple[Any, ...]  # The shapes of the problem, and of a norm's scale.
    candidates: list[Any]  # The heuristic's choice is the first.


@dataclasses.dataclass(frozen=True)
class XlaTime:
    """The entry for XLA as a matmul's candidate. Its key has "xla" in place of the kernel."""

    percent: int  # Of the fastest kernel's time.


_requests = contextvars.ContextVar[dict[str, Request] | None]("requests", default=None)


@contextlib.contextmanager
def recording() -> Iterator[dict[str, Request]]:
    """Collects, by their keys, the matmuls that are first traced inside a `with` block."""
    token = _requests.set(requests := dict[str, Request]())
    try:
        yield requests
    finally:
        _requests.reset(token)


def tiles_for[T](
    kernel: str,
    candidates: Callable[[Problem, Target], Iterable[T]],
    target: Target,
    problem: Problem,
    *scale: jax.Array,
    tried: int | None = None,
) -> T:
    """Returns the user's tuned tiles, or else the shipped ones, or else the first candidate.

    An entry only ever selects a candidate, so no table can make a kernel that is wrong. The
    tuner tries the first `tried` candidates, and an entry may select any.
    """
    key = _key(kernel, problem, len(scale))
    if (requests := _requests.get()) is not None:
        shapes = jax.eval_shape(lambda: (problem, *scale))
        distinct = list(dict.fromkeys(candidates(problem, target)))
        requests[key] = Request(kernel, shapes, distinct[:tried])
    for path in users_path(target), SHIPPED / _file_name(target):
        if (entry := read(path).get(key)) is not None:
            for tiles in candidates(problem, target):
                if _is_entry(tiles, entry):
                    return tiles
            warnings.warn(f"ignoring {key!r} in {path}: it cannot take {entry}", stacklevel=1)
    return next(iter(candidates(problem, target)))


def xla_key(key: str) -> str:
    return "xla " + key.partition(" ")[2]


def xla_percent(target: Target, problem: Problem, has_norm: bool) -> int | None:
    """Returns `XlaTime.percent` from the user's table, if the matmul has been tuned."""
    match read(users_path(target)).get(_key("xla", problem, has_norm)):
        case {"percent": int(percent)}:
            return percent
    return None


def as_entry(tiles: Any) -> dict[str, int]:
    return {name: value for name, value in vars(tiles).items() if isinstance(value, int)}


def _is_entry(tiles: Any, entry: Any) -> bool:
    """Says whether an entry names these tiles. An entry without a newer field has its default."""
    defaults = {f.name: f.default for f in dataclasses.fields(tiles) if isinstance(f.default, int)}
    return isinstance(entry, dict) and as_entry(tiles) == defaults | entry


def users_path(target: Target) -> Path:
    folder = os.environ.get(VARIABLE) or "~/.cache/pallas-kernels/tiles"
    return Path(folder).expanduser() / _file_name(target)


@functools.cache
def read(path: Path) -> Mapping[str, Any]:
    try:
        match json.loads(path.read_bytes()):
            case {"version": version, "tiles": dict(entries)} if version == FORMAT_VERSION:
                return entries
        raise ValueError(f"it is not a table of format {FORMAT_VERSION}")
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as error:
        warnings.warn(f"ignoring the tuned tiles in {path}: {error}", stacklevel=1)
        return {}


def store(path: Path, key: str, tiles: Any) -> None:
    """Adds an entry. A file that cannot be read is first set aside."""
    read.cache_clear()
    if not (entries := dict(read(path))) and path.exists():
        path.replace(path.with_suffix(".damaged"))
    entries[key] = as_entry(tiles)
    lines = ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in sorted(entries.items()))
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}")
    partial.write_text(f'{{"version": {FORMAT_VERSION}, "tiles": {{\n{lines}\n}}}}\n')
    partial.replace(path)
    read.cache_clear()


def _file_name(target: Target) -> str:
    return re.sub(r"\W+", "-", target.chip.lower()) + ".json"


def _key(kernel: str, problem: Problem, norm_arrays: int) -> str:
    return f"{kernel} {_described(problem)}" + " norm" * norm_arrays


def _described(problem: Problem) -> str:
    """Describes all that bears on a matmul's time, such as "1x4096x14336 int4/128 silu gated"."""
    output = problem.outputs[0]
    batch = f"{problem.batch}x" * (problem.batch > 1)
    w = output.weights[0]
    words = []
    if isinstance(w, Quantized):
        codes = w.bits if isinstance(w.bits, str) else f"int{w.bits}"
        words.append(f"{codes}/{w.group_size or 'all'}" + "z" * (w.zero_points is not None))
    marks = {
        "at": problem.transpose_a,
        "bt": problem.transpose_b,
        "tf32": problem.a.dtype.itemsize == 4,
        "f32": problem.out_dtype == "float32",
        "bias": output.bias is not None,
        str(output.activation): output.activation,
        "gated": problem.weights_per_output == 2,
        f"rope{problem.head_dim}": problem.head_dim,
        "residual": problem.has_residual,
        "kept": problem.keeps_products,
    }
    shape = f"{batch}{problem.m}x{problem.k}x{'+'.join(map(str, problem.widths))}"
    return " ".join([shape, *words, *(word for word, has in marks.items() if has)])
