"""Starting the scheduler's process, passing on what it says, and noticing its end."""

import asyncio
import contextlib
import json
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import AsyncIterator

from sgl_engram.configs.errors import StartupError
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.entrypoints import scheduler_main
from sgl_engram.managers.front.tokenizer import Tokenizer
from sgl_engram.managers.tokenizer_manager import TokenizerManager
from sgl_engram.protocol.channel import FrontChannel
from sgl_engram.protocol.messages import ControlReply, Failed, Outputs, Ready, ToFront

logger = logging.getLogger(__name__)

WATCH_SECONDS = 0.1
SHUTTING_DOWN = "The server is shutting down."


class SchedulerProcess:
    """The child and the channel to it. The child dies with the thread that made this object.

    It is a plain subprocess, not a `multiprocessing` one, so the caller's script is never imported a second time.
    """

    def __init__(self, args: ServerArgs) -> None:
        self.channel = FrontChannel()
        arguments = [self.channel.address, str(os.getpid()), json.dumps(args.public())]
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", scheduler_main.__name__, *arguments],
            stdin=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            start_new_session=True,  # Ctrl-C is for the front to handle
        )

    async def receive(self) -> list[ToFront]:
        """The next messages. A death without last words becomes a `Failed`."""
        while True:
            status = self._child.poll()  # before listening, so that last words are heard first
            if messages := await self.channel.receive(WATCH_SECONDS):
                return messages
            if status is not None:
                return [Failed(_obituary(status))]

    def close(self) -> None:
        if self._child.poll() is None:
            # It has nothing to save. Its group includes any compiler that it has started.
            os.killpg(self._child.pid, signal.SIGKILL)
            self._child.wait()
        self.channel.close()


@contextlib.asynccontextmanager
async def running(args: ServerArgs) -> AsyncIterator[TokenizerManager]:
    """A manager with a loaded scheduler behind it. If the scheduler ends, the manager is closed with the reason."""
    began = time.monotonic()
    config = await asyncio.to_thread(ModelConfig.load, args)
    with contextlib.closing(SchedulerProcess(args)) as scheduler:
        file = None if args.skip_tokenizer_init else config.tokenizer_file
        tokenizer = await asyncio.to_thread(Tokenizer, file) if file else None
        logger.info("Read the config%s in %.1f s", " and the tokenizer" if tokenizer else "", time.monotonic() - began)
        *_, ready = await scheduler.receive()
        if not isinstance(ready, Ready):
            raise StartupError(ready.message if isinstance(ready, Failed) else f"The scheduler began with {ready}.")
        logger.info("Started in %.1f s", time.monotonic() - began)
        manager = TokenizerManager(args, config, tokenizer, ready, scheduler.channel.send)
        relay = asyncio.create_task(_relay(scheduler, manager))
        try:
            yield manager
        finally:
            manager.close(SHUTTING_DOWN)
            relay.cancel()


async def _relay(scheduler: SchedulerProcess, manager: TokenizerManager) -> None:
    try:
        while not manager.closed.done():
            for message in await scheduler.receive():
                match message:
                    case Outputs():
                        manager.on_outputs(message.outputs)
                    case ControlReply():
                        manager.on_control_reply(message)
                    case Failed():
                        manager.close(message.message)
            await asyncio.sleep(0)  # readers get their turn even if more is waiting
    except Exception as error:  # without the relay every request would hang
        logger.exception("Cannot handle the scheduler's message")
        manager.close(f"The front process failed: {error!r}")


def _obituary(status: int) -> str:
    if status >= 0:
        return f"The scheduler exited with status {status}."
    hint = ", perhaps for lack of memory" if -status == signal.SIGKILL else ""
    return f"The scheduler was ended by signal {-status} ({signal.strsignal(-status)}){hint}."
