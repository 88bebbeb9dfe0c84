"""A `TokenizerManager` on an event loop of its own, which any thread can call."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import TypeVar

import uvloop

from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.entrypoints.supervisor import running
from sgl_engram.frontend.errors import ServerError
from sgl_engram.frontend.tokenizer_manager import TokenizerManager

T = TypeVar("T")


class EngineThread:
    def __init__(self, args: ServerArgs) -> None:
        """Returns once the model is loaded."""
        self._pid = os.getpid()
        self._lock = threading.RLock()  # a finaliser may call in on a thread that holds it
        self._stopping = False
        self._started: Future[TokenizerManager] = Future()
        self._loop = uvloop.new_event_loop()
        self._main = self._loop.create_task(self._serve(args))
        self._thread = threading.Thread(target=self._run, name="sgl-engram", daemon=True)
        self._thread.start()
        try:
            self._manager = self._started.result()
        except BaseException:
            self.stop()
            raise

    def call(self, function: Callable[[TokenizerManager], Awaitable[T]]) -> Future[T]:
        """Runs `function` on the loop. Cancelling the future cancels it."""

        async def run() -> T:
            return await function(self._manager)

        if os.getpid() != self._pid:
            raise ServerError("An engine cannot be used from a forked process.")
        with self._lock:
            if self._stopping:
                raise ServerError("The engine has been shut down.")
            return asyncio.run_coroutine_threadsafe(run(), self._loop)

    def post(self, callback: Callable[[], object]) -> None:
        """Runs `callback` on the loop, unless that has ended."""
        with self._lock:
            if not self._stopping and os.getpid() == self._pid:
                self._loop.call_soon_threadsafe(callback)

    def stop(self) -> None:
        with self._lock:
            self.post(self._main.cancel)
            self._stopping = True
        if threading.current_thread() is not self._thread and os.getpid() == self._pid:
            self._thread.join()

    def _run(self) -> None:
        with contextlib.suppress(asyncio.CancelledError):
            self._loop.run_until_complete(self._main)
        # The manager is closed by now, so each call still open is about to raise its error.
        while calls := asyncio.all_tasks(self._loop):
            self._loop.run_until_complete(asyncio.wait(calls))
        self._loop.close()

    async def _serve(self, args: ServerArgs) -> None:
        try:
            async with running(args) as manager:
                self._started.set_result(manager)
                await asyncio.shield(manager.closed)  # the other ranks must not hold their GPUs after a failure
        except Exception as error:
            self._started.set_exception(error)
        await self._loop.create_future()  # only `stop` ends the loop, so that `post` never finds it closed
