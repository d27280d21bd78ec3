"""Compiles the engine's programs ahead of their first call, and keeps them."""

import concurrent.futures
import contextlib
import gc
import os
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import jax

# Shows a label for as long as a `with` block takes.
type Progress = Callable[[str], contextlib.AbstractContextManager[Any]]


@jax.tree_util.register_static
class _Table:
    def __init__(self) -> None:
        self.programs: dict[Hashable, Any] = {}


class Compiler:
    """A table of compiled programs, in which `str(key)` describes each."""

    def __init__(
        self, progress: Progress, is_concurrent: Callable[[Any], bool] = lambda key: False
    ) -> None:
        """Makes an empty table. `is_concurrent(key)` lets that program's kernels overlap."""
        self._progress = progress
        self._is_concurrent = is_concurrent
        # JAX traces this anew for each state of the settings that change a program, such as
        # `pk.use_implementation`, so each state gets a table of its own.
        self._new_table = jax.jit(lambda: _Table())
        self._programs: dict[Hashable, Any] = {}

    def follow_settings(self) -> None:
        """Switches to the programs for this thread's present JAX settings."""
        self._programs = self._new_table.eval_shape().programs

    def __getitem__(self, key: Hashable) -> Any:
        return self._programs[key]

    def lacks(self, keys: Iterable[Hashable]) -> bool:
        return any(key not in self._programs for key in keys)

    def compile(self, keys: Iterable[Hashable], lower: Callable[[Any], jax.stages.Lowered]) -> None:
        """Compiles the missing programs. That frees the GIL, so it overlaps the next lowering."""
        self.follow_settings()
        if not (missing := [key for key in keys if key not in self._programs]):
            return
        what = ", ".join(map(str, missing)) if len(missing) < 4 else f"{len(missing)} programs"
        with (
            self._progress(f"Compiling {what}"),
            concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool,
        ):
            futures = {
                key: pool.submit(_compiled, lower(key), self._is_concurrent(key)) for key in missing
            }
            programs = self._programs | {key: future.result() for key, future in futures.items()}
        self.follow_settings()  # Lowering may import a part of JAX that adds a setting.
        self._programs.update(programs)


@contextlib.contextmanager
def collecting_once() -> Iterator[None]:
    """Puts off the garbage collector's passes until the end, so that none is due in a step.

    Tracing makes many objects that last, and a pass over them takes most of a second.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
            gc.collect()


def _compiled(program: jax.stages.Lowered, is_concurrent: bool) -> jax.stages.Compiled:
    """Compiles without XLA's autotuning, which takes seconds, unless XLA has matmuls to run."""
    has_matmuls = "dot_general" in program.as_text()
    options: dict[str, Any] = {} if has_matmuls else {"xla_gpu_autotune_level": 0}
    if is_concurrent:
        options["xla_gpu_command_buffer_scheduling_mode"] = "CONCURRENT"
    return program.compile(options)
