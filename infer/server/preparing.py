"""Prepares requests off the HTTP thread, so that the slow ones hold up only each other."""

import asyncio
import bisect
import collections
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from infer.server.bodies import RequestBody

_SIZES = 2**14, 2**18  # The bytes of a body at which the next class starts.


class Preparer:
    """Keeps a pool of threads for each class of size, with and without a grammar or pictures."""

    def __init__(self) -> None:
        self._pools: dict[tuple[int, bool, bool], ThreadPoolExecutor] = collections.defaultdict(
            lambda: ThreadPoolExecutor(min(os.cpu_count() or 1, 8), "prepare")
        )

    async def run[B: RequestBody, T](
        self, kind: type[B], content: bytes, prepare: Callable[[B], T]
    ) -> T:
        run = asyncio.get_running_loop().run_in_executor
        if size := bisect.bisect(_SIZES, len(content)):
            body = await run(self._pools[size, False, False], kind.parse, content)
        else:
            body = kind.parse(content)
        may_have_pictures = b"base64" in content  # A small file can take long to decode.
        pool = self._pools[size, body.may_need_a_grammar, may_have_pictures]
        return await run(pool, prepare, body)
