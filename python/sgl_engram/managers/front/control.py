"""Commands to the scheduler, each awaited until it is answered."""

import asyncio
import itertools
from collections.abc import Callable

from sgl_engram.managers.front.errors import ServerError
from sgl_engram.protocol.messages import Command, Control, ControlReply

ANSWER_SECONDS = 300  # a command waits for the step in progress, which on a CPU may be long


class ControlCalls:
    def __init__(self, send: Callable[[Control], None]) -> None:
        self._send = send
        self._ids = itertools.count()
        self._waiting: dict[int, asyncio.Future[ControlReply]] = {}

    async def call(self, command: Command) -> ControlReply:
        call_id = next(self._ids)
        self._waiting[call_id] = asyncio.get_running_loop().create_future()
        try:
            self._send(Control(call_id, command))
            return await asyncio.wait_for(self._waiting[call_id], ANSWER_SECONDS)
        except TimeoutError:
            raise ServerError(f"The scheduler has not answered for {ANSWER_SECONDS} s.") from None
        finally:
            del self._waiting[call_id]

    def answer(self, reply: ControlReply) -> None:
        if (waiting := self._waiting.get(reply.id)) and not waiting.done():
            waiting.set_result(reply)

    def fail(self, reason: str) -> None:
        for waiting in self._waiting.values():
            if not waiting.done():
                waiting.set_exception(ServerError(reason))
