"""Keeps lowered programs beside JAX's compiled ones.

JAX finds a compiled program by its lowered text, so every start would lower the kernels again.
That takes several times as long as tracing, which still happens, with its checks and warnings.
"""

import contextlib
import hashlib
import os
import re
import warnings
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jaxlib

import pallas_kernels

# A trace does not show the kernels' inline code. It is read now, as it may be edited later.
_SOURCES = sorted(Path(pallas_kernels.__file__).parent.rglob("*.py"))
_SOURCE_HASH = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()


def kept(function: Callable[..., Any], constants: str) -> Callable[..., Any]:
    """Wraps a function for `jax.jit`. `constants` must tell apart the arrays that it holds."""

    def call(*arguments: Any) -> Any:
        cache = jax.config.jax_enable_compilation_cache and jax.config.jax_compilation_cache_dir
        if not cache or "://" in cache or jax.sharding.get_abstract_mesh().axis_names:
            return function(*arguments)
        leaves, structure = jax.tree.flatten(arguments)
        results: Any = None  # Their structure, once traced.

        @jax.jit
        def flat(*leaves: jax.Array) -> list[jax.Array]:
            nonlocal results
            arrays, results = jax.tree.flatten(function(*jax.tree.unflatten(structure, leaves)))
            return arrays

        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves]
        program = flat.trace(*types).jaxpr.pretty_print()
        if "InterpretGPUParams" in program:  # The simulator calls Python, so it cannot be stored.
            return results.unflatten(flat(*leaves))
        path = Path(cache) / "lowered" / _key(program, constants)
        lowered = _stored(path, lambda: jax.export.export(flat)(*types).serialize())
        return results.unflatten(jax.export.deserialize(lowered).call(*leaves))

    return call


def _key(program: str, constants: str) -> str:
    makers = _SOURCE_HASH, jax.__version__, jaxlib.__version__, jax.devices()[0].device_kind
    text = re.sub(r" at 0x\w+", "", f"{makers}{jax.config.values}{constants}{program}")
    return hashlib.sha256(text.encode()).hexdigest()


def _stored(path: Path, make: Callable[[], bytearray]) -> bytearray:
    with contextlib.suppress(OSError, zlib.error):  # zlib's checksum finds any damage.
        return bytearray(zlib.decompress(path.read_bytes()))
    content, partial = make(), path.with_suffix(f".{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(zlib.compress(content))
        partial.replace(path)
    except OSError as error:
        warnings.warn(f"cannot keep the lowered program: {error}", stacklevel=1)
    return content
