"""What both kinds of server put between the front and the scheduler, so that the scheduler never waits for a peer."""

import asyncio
import concurrent.futures
import hashlib
import logging
import threading
from abc import ABC, abstractmethod
from array import array
from collections import deque
from collections.abc import Coroutine

from msgspec.structs import replace

from sgl_engram.disaggregation.link import HandoffError
from sgl_engram.protocol.channel import Channel
from sgl_engram.protocol.messages import (
    Cancel,
    Control,
    ControlReply,
    Finish,
    Generate,
    Output,
    Outputs,
    Pause,
    Refuse,
    Room,
    ToFront,
    ToScheduler,
)

logger = logging.getLogger(__name__)

_POLL_S = 0.001  # how often an idle scheduler looks for news while hand-offs are open


class Gate(ABC):
    """A channel that holds each request back for its other half. Hand-offs are tasks on a thread of their own."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._loop = channel, asyncio.new_event_loop()
        self._open: dict[int, concurrent.futures.Future[None]] = {}
        self._inward: deque[ToScheduler] = deque()
        self._outward: deque[Output] = deque()
        self._failures = 0
        threading.Thread(target=self._loop.run_forever, name="hand-off", daemon=True).start()

    def receive(self, timeout: float) -> list[ToScheduler]:
        waiting = self._open or self._inward or self._outward
        passed = [
            message
            for message in self._channel.receive(min(timeout, _POLL_S) if waiting else timeout)
            if self._sift(message)
        ]
        self._flush()
        news = [self._inward.popleft() for _ in range(len(self._inward))]
        return [message for message in news if not isinstance(message, Generate) or message.id in self._open] + passed

    def send(self, message: ToFront) -> None:
        self._flush()
        if isinstance(message, ControlReply):
            message = replace(
                message, load=replace(message.load, num_handoffs=len(self._open), num_failed_handoffs=self._failures)
            )
        elif isinstance(message, Outputs):
            message = Outputs([kept for output in message.outputs if (kept := self._intercept(output))])
        self._channel.send(message)

    @abstractmethod
    async def _hand_off(self, request: Generate, room: Room) -> None:
        """Raises `HandoffError` to fail the request, and is cancelled if the request is."""

    @abstractmethod
    async def _refuse(self, room: Room, message: str) -> None: ...

    @abstractmethod
    def _intercept(self, output: Output) -> Output | None:
        """What the front hears of the scheduler's output. Called on the scheduler's thread."""

    def _sift(self, message: ToScheduler) -> bool:
        """Whether the scheduler gets it now."""
        match message:
            case Generate(room=Room() as room):
                task = self._open[message.id] = self._start(self._watch(message, room))
                task.add_done_callback(lambda _: self._open.pop(message.id, None))
                return False
            case Refuse():
                for room in message.rooms:
                    self._start(self._refuse(room, message.message))
                return False
            case Cancel():
                self._cancel(message.ids)
            case Control(command=Pause(mode="abort")):
                self._inward.append(Cancel(ended := self._cancel(list(self._open))))
                self._outward.extend(
                    Output(number, finish=Finish("abort", "Generation was paused.")) for number in ended
                )
        return True

    def _cancel(self, ids: list[int]) -> list[int]:
        return [number for number in ids if (task := self._open.get(number)) and task.cancel()]

    def _start(self, work: Coroutine[None, None, None]) -> concurrent.futures.Future[None]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def _watch(self, request: Generate, room: Room) -> None:
        try:
            await self._hand_off(request, room)
        except Exception as error:
            if not isinstance(error, HandoffError):
                logger.exception("A hand-off failed.")
            self._failures += 1
            self._inward.append(Cancel([request.id]))
            self._outward.append(Output(request.id, finish=Finish("error", f"The hand-off failed: {error}")))

    def _flush(self) -> None:
        if outputs := [self._outward.popleft() for _ in range(len(self._outward))]:
            self._channel.send(Outputs(outputs))


def prompt_digest(request: Generate) -> bytes:
    return hashlib.sha256(
        b"".join([array("i", request.input_ids), *(image.digest for image in request.images)])
    ).digest()
