"""Preparing requests off the event loop, with a pool for each kind of slow work so that none queues behind another."""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from sgl_engram.grammar.compiler import COMPILER_THREADS

T = TypeVar("T")

LONG_CHARACTERS = 2**18  # encoding more takes long enough that short prompts should not wait for it
MEMORY_BOUND_THREADS = 8  # a large image or a long text takes hundreds of MB while it is worked on

is_bulky = contextvars.ContextVar("is_bulky", default=False)  # whether the current request takes long even to read
_bulky_requests = ThreadPoolExecutor(2, "sgl-engram-bulky")  # their work needs the GIL, so more would not help


async def in_thread(work: Callable[..., T], *args: object) -> T:
    """Like `asyncio.to_thread`, but ordinary requests never queue behind a flood of bulky ones."""
    pool = _bulky_requests if is_bulky.get() else None
    return await asyncio.get_running_loop().run_in_executor(pool, contextvars.copy_context().run, work, *args)


class ThreadPools:
    def __init__(self) -> None:
        self._grammars = ThreadPoolExecutor(COMPILER_THREADS, "sgl-engram-grammar")
        self._images = ThreadPoolExecutor(MEMORY_BOUND_THREADS, "sgl-engram-image")
        self._long_texts = ThreadPoolExecutor(MEMORY_BOUND_THREADS, "sgl-engram-text")

    async def compile(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._grammars, work)

    async def tokenize(self, work: Callable[[], T], characters: int, has_images: bool = False) -> T:
        pool = self._images if has_images else self._long_texts if characters > LONG_CHARACTERS else None
        return await (asyncio.get_running_loop().run_in_executor(pool, work) if pool else in_thread(work))
