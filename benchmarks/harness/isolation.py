"""Runs a measurement in a process of its own, whose peak memory is then its alone."""

import concurrent.futures
import multiprocessing
from collections.abc import Callable
from typing import Any


def in_fresh_process[T](function: Callable[..., T], *arguments: Any) -> T:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()
