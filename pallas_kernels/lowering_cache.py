"""Lowers each kernel once, keeps the result on disk, and compiles it in the background.

JAX finds a compiled program by its lowered text, so every start would lower its kernels again, and
so would every program that shares them. That takes several times as long as tracing, which still
happens, with its checks and warnings. XLA also compiles a program's kernels one after another, but
it reuses those that this process has already compiled.
"""

import concurrent.futures
import contextlib
import hashlib
import os
import re
import warnings
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend import core

# A trace does not show the kernels' inline code. It is read now, as it may be edited later.
_SOURCES = sorted(Path(__file__).parent.rglob("*.py"))
_SOURCE_HASH = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()
_COMPILERS = concurrent.futures.ThreadPoolExecutor(os.cpu_count(), "pallas-kernels-compiler")
_IN_MEMORY: dict[str, bytearray] = {}  # It serves when JAX's cache has no local folder.

# Set it with `with enabled(True):`, around code that maps no kernel. It serves only one device.
enabled = jax.make_user_context(False)


def kept(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a function of arrays, which must close over no traced value."""

    def call(*arguments: Any) -> Any:
        if jax.sharding.get_abstract_mesh().size > 1:
            return kernel(*arguments)
        leaves, structure = jax.tree.flatten(arguments)
        results: Any = None  # Their structure, once traced.

        @jax.jit
        def flat(*leaves: jax.Array) -> list[jax.Array]:
            nonlocal results
            arrays, results = jax.tree.flatten(kernel(*jax.tree.unflatten(structure, leaves)))
            return arrays

        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in map(jax.typeof, leaves)]
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            lowered = _lowered(flat, types)
        return results.unflatten(jax.export.deserialize(lowered).call(*leaves))

    return call if enabled.value else kernel


def _lowered(jitted: Any, types: list[jax.ShapeDtypeStruct]) -> bytearray:
    def lower() -> bytearray:
        exported = jax.export.export(jitted)(*types)
        _COMPILERS.submit(jax.jit(exported.call).lower(*types).compile)
        return exported.serialize()

    key = _key(jitted.trace(*types).jaxpr)
    folder = jax.config.jax_enable_compilation_cache and jax.config.jax_compilation_cache_dir
    if folder and "://" not in folder:
        return _stored(Path(folder) / "lowered" / key, lower)
    _IN_MEMORY[key] = _IN_MEMORY.get(key) or lower()
    return _IN_MEMORY[key]


def _key(jaxpr: Any) -> str:
    """Hashes the trace and its constants, our sources, JAX's version and settings, and the GPU."""
    makers = _SOURCE_HASH, jax.__version__, jax.lib.__version__, jax.devices()[0].device_kind
    text = re.sub(r" at 0x\w+", "", f"{makers}{jax.config.values}{jaxpr.pretty_print()}")
    key = hashlib.sha256(text.encode())
    for constant in _constants(jaxpr, set()):
        is_key = jax.dtypes.issubdtype(jax.typeof(constant).dtype, jax.dtypes.prng_key)
        key.update(np.asarray(jax.random.key_data(constant) if is_key else constant).tobytes())
    return key.hexdigest()


def _constants(value: Any, seen: set[int]) -> Iterator[Any]:
    """Yields the arrays in a jaxpr, at any depth. Its text shows only their shapes."""
    if isinstance(value, tuple | list):
        for each in value:
            yield from _constants(each, seen)
    elif isinstance(value, np.ndarray | jax.Array):
        if not isinstance(value, jax.core.Tracer):  # A kernel holds its refs as constants.
            yield value
    elif isinstance(value, core.Literal):
        yield value.val
    elif hasattr(value, "eqns") and id(value) not in seen:
        seen.add(id(value))
        yield from _constants(getattr(value, "consts", ()), seen)
        yield from _constants(getattr(value, "jaxpr", value).outvars, seen)
        for equation in value.eqns:
            yield from _constants([*equation.invars, *equation.params.values()], seen)


def _stored(path: Path, make: Callable[[], bytearray]) -> bytearray:
    with contextlib.suppress(OSError, zlib.error):  # zlib's checksum finds any damage.
        return bytearray(zlib.decompress(path.read_bytes()))
    content = make()
    partial = path.with_suffix(f".{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(zlib.compress(content))
        partial.replace(path)
    except OSError as error:
        warnings.warn(f"cannot keep the lowered kernel: {error}", stacklevel=1)
    return content
