"""What both kinds of server put between the front and the scheduler, so that the scheduler never waits for a peer."""

import asyncio
import concurrent.futures
import contextlib
import hashlib
import logging
import threading
import time
from abc import ABC, abstractmethod
from array import array
from collections import deque
from collections.abc import AsyncIterator, Coroutine

import msgspec
from msgspec.structs import replace

from sgl_engram.disaggregation.connection import Credentials, HandoffError
from sgl_engram.disaggregation.frames import Status
from sgl_engram.protocol.channel import Channel
from sgl_engram.protocol.messages import (
    PAUSED,
    BootstrapRoom,
    Cancel,
    Control,
    ControlReply,
    FailUnmatched,
    Finish,
    Generate,
    Output,
    Outputs,
    Pause,
    RejectRooms,
    SetWeightVersion,
    ToFront,
    ToScheduler,
)

logger = logging.getLogger(__name__)

_POLL_S = 0.001  # how often an idle scheduler looks for the front's messages while hand-offs are open
_UNMATCHED = Finish("error", "A weight update began before the request's other half came. Send it again.", 503)


class HandoffChannel(ABC):
    """A channel that holds each request back for its other half. Hand-offs are tasks on a thread of their own."""

    def __init__(self, channel: Channel, own: Credentials) -> None:
        self._channel, self._own, self._loop = channel, own, asyncio.new_event_loop()
        self._open: dict[int, concurrent.futures.Future[None]] = {}
        self._held: set[int] = set()  # the open ones that the scheduler has not seen
        self._unmatched: set[int] = set()  # the open ones whose other half has not come
        self._whole: set[int] = set()  # requests with no other half, such as health probes
        self._inward: deque[ToScheduler] = deque()
        self._outward: deque[Output] = deque()
        self._news = threading.Event()  # of either queue
        self._failures = self._finished = self._bytes = 0
        self._seconds = 0.0
        threading.Thread(target=self._loop.run_forever, name="hand-off", daemon=True).start()

    def receive(self, timeout: float) -> list[ToScheduler]:
        if timeout and (self._open or self._news.is_set()):  # in this order: a task leaves its news, then closes
            self._news.wait(min(timeout, _POLL_S))
            timeout = 0
        self._news.clear()
        passed = list(filter(self._intercept, self._channel.receive(timeout)))
        self._flush()
        news = [self._inward.popleft() for _ in range(len(self._inward))]
        self._held.difference_update([message.id for message in news if isinstance(message, Generate)])
        return [message for message in news if not isinstance(message, Generate) or message.id in self._open] + passed

    def send(self, message: ToFront) -> None:
        self._flush()
        if isinstance(message, ControlReply):
            load = replace(
                message.load,
                num_waiting_reqs=message.load.num_waiting_reqs + len(self._held),
                num_handoffs=len(self._open),
                num_failed_handoffs=self._failures,
                num_finished_handoffs=self._finished,
                handoff_bytes=self._bytes,
                handoff_seconds=self._seconds,
            )
            message = replace(message, load=load)
        elif isinstance(message, Outputs):
            message = Outputs([each for each in message.outputs if each.id in self._whole or not self._divert(each)])
            if self._whole:
                self._whole.difference_update([output.id for output in message.outputs if output.finish])
        self._channel.send(message)

    @abstractmethod
    async def _hand_off(self, request: Generate, room: BootstrapRoom) -> None:
        """Raises `HandoffError` to fail the request, and is cancelled if the request is."""

    @abstractmethod
    async def _refuse(self, room: BootstrapRoom, reason: HandoffError) -> None: ...

    @abstractmethod
    def _divert(self, output: Output) -> bool:
        """Whether the scheduler's output has been taken, and is not for the front. Called on the scheduler's thread."""

    def _tell_scheduler(self, message: ToScheduler) -> None:
        self._inward.append(message)
        self._news.set()

    def _tell_front(self, output: Output) -> None:
        self._outward.append(output)
        self._news.set()

    @contextlib.asynccontextmanager
    async def _matched(self, request: Generate) -> AsyncIterator[None]:
        """Around a hand-off whose halves have met."""
        self._unmatched.discard(request.id)
        began = time.monotonic()
        yield
        self._finished += 1
        self._seconds += time.monotonic() - began

    def _intercept(self, message: ToScheduler) -> bool:
        """Whether the scheduler gets it now."""
        match message:
            case Generate(room=BootstrapRoom() as room):
                number = message.id
                self._held.add(number)
                self._unmatched.add(number)
                task = self._open[number] = self._start(self._watch(message, room))
                task.add_done_callback(lambda _: self._forget(number))
                return False
            case Generate():
                self._whole.add(message.id)
            case RejectRooms():
                self._start(self._refuse_all(message))
                return False
            case Cancel():
                self._whole.difference_update(message.ids)
                self._cancel(message.ids)
            case Control(command=SetWeightVersion(version=version)):
                self._set_weight_version(version)
            case Control(command=Pause(mode="abort")):
                self._end(list(self._open), PAUSED)
            case Control(command=FailUnmatched()):
                self._end(list(self._unmatched), _UNMATCHED)
        return True

    def _set_weight_version(self, version: str) -> None:
        """Every weight update ends with this. Called on the scheduler's thread."""
        self._own.relabel(version)

    def _cancel(self, ids: list[int]) -> list[int]:
        return [number for number in ids if (task := self._open.get(number)) and task.cancel()]

    def _end(self, ids: list[int], finish: Finish) -> None:
        self._inward.append(Cancel(ended := self._cancel(ids)))
        self._outward.extend(Output(number, finish=finish) for number in ended)

    def _forget(self, number: int) -> None:
        self._held.discard(number)
        self._unmatched.discard(number)
        del self._open[number]

    def _start(self, work: Coroutine[None, None, None]) -> concurrent.futures.Future[None]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def _watch(self, request: Generate, room: BootstrapRoom) -> None:
        try:
            await self._hand_off(request, room)
        except Exception as error:
            if not isinstance(error, HandoffError):
                logger.exception("A hand-off failed.")
            finish = Finish("abort", "The request was aborted on the other server.")
            if status := HandoffError.from_ending(error).status:
                self._failures += 1
                finish = Finish("error", f"The hand-off failed: {error}", status)
            self._tell_scheduler(Cancel([request.id]))
            self._tell_front(Output(request.id, finish=finish))

    async def _refuse_all(self, refusal: RejectRooms) -> None:
        """One room at a time, so that a large batch opens no flood of connections."""
        status: Status = None if refusal.status is None else 400 if refusal.status < 500 else 503
        for room in refusal.rooms:
            await self._refuse(room, HandoffError(refusal.message, status))

    def _flush(self) -> None:
        if outputs := [self._outward.popleft() for _ in range(len(self._outward))]:
            self._channel.send(Outputs(outputs))


def request_digests(request: Generate) -> dict[str, bytes]:
    """What shapes the prefill server's results, each under its name for an error message."""
    digests = {
        "prompts": b"".join([array("i", request.input_ids), *(image.digest for image in request.images)]),
        "requests for logprobs": msgspec.msgpack.encode(request.logprobs),
        "requests for routed experts": msgspec.msgpack.encode(request.routing_start),
        "values of `max_new_tokens`": msgspec.msgpack.encode(request.sampling.max_new_tokens > 0),
    }
    return {name: hashlib.sha256(value).digest() for name, value in digests.items()}
