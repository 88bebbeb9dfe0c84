"""Commands to the scheduler, each awaited until it is answered."""

import asyncio
import itertools
from collections.abc import Callable

from sgl_engram.frontend.errors import ServerError
from sgl_engram.protocol.messages import Command, Control, ControlReply, Describe, Heartbeat, MaintenanceCommand

ANSWER_SECONDS = 300  # a command waits for the step in progress, which on a CPU may be long


class ControlCalls:
    def __init__(self, send: Callable[[Control], None]) -> None:
        self._send = send
        self._ids = itertools.count()
        self._waiting: dict[int, asyncio.Future[ControlReply]] = {}
        self._maintenance = asyncio.Lock()
        self._describing: set[asyncio.Future[ControlReply]] = set()
        self._latest: ControlReply | None = None
        self._blocked = False  # whether the scheduler has announced that it will not answer for a while
        self._refreshing = False  # whether it has been asked for a newer reply meanwhile
        self._failure: str | None = None

    @property
    def in_maintenance(self) -> bool:
        return self._maintenance.locked() or self._blocked

    async def call(self, command: Command) -> ControlReply:
        """Queues behind any maintenance command, however long that takes."""
        async with self._maintenance:
            answer = self._ask(command)
        return await _in_time(answer)

    async def describe(self) -> ControlReply:
        """During maintenance or a slow step it returns the last reply, so health checks and scrapes are answered."""
        if self._blocked and self._latest and not self._failure:
            if not (self._refreshing or self._maintenance.locked()):  # slow steps may follow each other for hours
                self._refreshing = True
                self._send(Control(next(self._ids), Describe()))
            return self._latest
        self._describing.add(answer := self._ask(Describe()))
        answer.add_done_callback(self._describing.discard)
        return await _in_time(answer)

    async def command(self, command: MaintenanceCommand) -> ControlReply:
        """It has no deadline. Do not cancel it, since the scheduler would go on."""
        async with self._maintenance:
            await self._ask(Describe())  # for `describe`, and so that no earlier answer is stuck behind it
            return await self._ask(command)

    def hear(self, heartbeat: Heartbeat) -> None:
        """Maintenance can begin without a command: a profile is written once it has all its steps."""
        self._blocked = heartbeat.grace > 0
        if self._blocked and self._latest:
            for waiting in self._describing:
                if not waiting.done():
                    waiting.set_result(self._latest)

    def answer(self, reply: ControlReply) -> None:
        self._latest, self._refreshing = reply, False
        if (waiting := self._waiting.pop(reply.id, None)) and not waiting.done():
            waiting.set_result(reply)

    def fail(self, reason: str) -> None:
        """Fails all open and later calls."""
        self._failure = reason
        for waiting in self._waiting.values():
            if not waiting.done():
                waiting.set_exception(ServerError(reason))

    def _ask(self, command: Command) -> asyncio.Future[ControlReply]:
        if self._failure:
            raise ServerError(self._failure)
        call_id = next(self._ids)
        self._waiting[call_id] = asyncio.get_running_loop().create_future()
        self._send(Control(call_id, command))
        return self._waiting[call_id]


async def _in_time(answer: asyncio.Future[ControlReply]) -> ControlReply:
    try:
        return await asyncio.wait_for(answer, ANSWER_SECONDS)
    except TimeoutError:
        raise ServerError(f"The scheduler has not answered for {ANSWER_SECONDS} s.") from None
