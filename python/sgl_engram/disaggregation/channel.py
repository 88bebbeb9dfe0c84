"""What both kinds of server put between the front and the scheduler, so that the scheduler never waits for a peer.

A hand-off is a record, not a task, and costs nothing while it waits. Two threads advance it under one lock: the
scheduler's, with the front's messages and its own outputs, and the I/O thread, with the peers' frames. A pause or a
change of weights therefore falls wholly before or after each decision that depends on it.
"""

import asyncio
import hashlib
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Coroutine, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import msgspec
import torch
from msgspec.structs import replace

from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.disaggregation import connection, frames
from sgl_engram.disaggregation.connection import PeerConnection
from sgl_engram.disaggregation.errors import ABORTED, HandoffError
from sgl_engram.disaggregation.transport import Transport
from sgl_engram.protocol import messages
from sgl_engram.protocol.channel import Channel
from sgl_engram.protocol.messages import BootstrapRoom, Finish, Generate, Load, Output, ToFront, ToScheduler

_BURST = 1024  # of the front's messages between two steps, so that a flood stalls neither streams nor heartbeats
_WORKERS = 8


@dataclass(frozen=True)
class LocalServer:
    """This server, as its peers see it."""

    args: ServerArgs
    settings: dict[str, str]  # what both servers must agree on, each under its name for an error message
    weights_digest: Callable[[], str]
    transport: Transport
    device: torch.device


@dataclass
class Deadline:
    """It stands still while either server is paused."""

    seconds: float
    complaint: str
    elapsed: float = 0.0

    def tick(self) -> HandoffError | None:
        self.elapsed += connection.TICK_S
        return HandoffError(f"{self.complaint} within {self.seconds:g} s", 504) if self.elapsed > self.seconds else None


class HandoffChannel(ABC):
    """Holds each request back for its other half. The hooks are called with the lock held."""

    def __init__(self, channel: Channel, own: LocalServer) -> None:
        self._channel, self._own, self._lock = channel, own, threading.Lock()
        self._secret = own.args.disaggregation_secret or ""
        self._weights = frames.WeightStamp(own.weights_digest(), own.args.weight_version)
        self._generation_paused = False
        self._hold: int | None = None  # during a weight update, the id of the latest `HoldHandoffs`
        self._unread: deque[ToScheduler] = deque()
        self._inward: list[ToScheduler] = []
        self._outward: list[Output] = []
        self._scheduled: set[int] = set()  # the requests that the scheduler has
        self._totals = dict.fromkeys(("num_failed_handoffs", "num_finished_handoffs", "handoff_bytes"), 0)
        self._handoff_seconds = 0.0
        self._loop = asyncio.new_event_loop()
        self._workers = ThreadPoolExecutor(_WORKERS, "hand-off", self._bind_device)
        self._loop.set_default_executor(self._workers)
        self._tasks: set[Future[None]] = set()  # the loop only holds weak references
        self._crash: BaseException | None = None

    def start(self) -> None:
        def run() -> None:
            self._bind_device()
            self._loop.run_forever()

        self._spawn(self._keep_time())
        threading.Thread(target=run, name="hand-off", daemon=True).start()

    def receive(self, timeout: float) -> list[ToScheduler]:
        if self._crash:  # requests would otherwise wait for ever
            raise self._crash
        self._unread += self._channel.receive(0 if self._unread or self._inward or self._outward else timeout)
        if not (self._unread or self._inward or self._outward):
            return []
        with self._lock:
            for _ in range(min(len(self._unread), _BURST)):
                self._intercept(self._unread.popleft())
            passed, self._inward = self._inward, []
        self._flush()
        return passed

    def send(self, message: ToFront) -> None:
        with self._lock:
            if isinstance(message, messages.Outputs):
                self._scheduled.difference_update([output.id for output in message.outputs if output.finish])
                self._on_outputs(message.outputs)
            elif isinstance(message, messages.ControlReply):
                message = self._completed(message)
        self._flush()
        if not isinstance(message, messages.Outputs):
            self._channel.send(message)

    def wake(self) -> None:
        self._channel.wake()

    @abstractmethod
    def _open(self, request: Generate, room: BootstrapRoom) -> None: ...

    @abstractmethod
    def _reject(self, room: BootstrapRoom, reason: HandoffError) -> None:
        """The front has refused this room's request."""

    @abstractmethod
    def _abort(self, number: int, reason: HandoffError) -> None:
        """Ends an open hand-off and tells the peer, but not the front."""

    @abstractmethod
    def _on_weights(self) -> None: ...

    @abstractmethod
    def _on_resume(self) -> None: ...

    @abstractmethod
    def _on_tick(self) -> None:
        """Not called while this server is paused."""

    @abstractmethod
    def _connections(self) -> Iterable[PeerConnection]: ...

    @abstractmethod
    def _open_ids(self) -> Collection[int]: ...

    @abstractmethod
    def _unscheduled(self) -> int:
        """How many open hand-offs the scheduler knows nothing of."""

    def _on_outputs(self, outputs: list[Output]) -> None:
        self._outward += outputs

    @property
    def _paused(self) -> bool:
        return self._generation_paused or self._hold is not None

    def _bootstrap_deadline(self) -> Deadline:
        return Deadline(self._own.args.disaggregation_bootstrap_timeout, "its other half did not come")

    def _transfer_deadline(self) -> Deadline:
        return Deadline(self._own.args.disaggregation_waiting_timeout, "the state was not handed over")

    def _tell_scheduler(self, message: ToScheduler) -> None:
        if isinstance(message, Generate):
            self._scheduled.add(message.id)
        elif isinstance(message, messages.Cancel):
            self._scheduled.difference_update(message.ids)
        self._inward.append(message)
        if len(self._inward) == 1:
            self.wake()

    def _tell_front(self, output: Output) -> None:
        self._outward.append(output)
        if len(self._outward) == 1:
            self.wake()

    def _count_finished(self, started_at: float) -> None:
        self._totals["num_finished_handoffs"] += 1
        self._handoff_seconds += time.monotonic() - started_at

    def _report_failure(self, number: int, error: HandoffError) -> None:
        finish = Finish("abort", "The request was aborted on the other server.")
        if error.status:
            self._totals["num_failed_handoffs"] += 1
            finish = Finish("error", f"The hand-off failed: {error}", error.status)
        self._tell_front(Output(number, finish=finish))

    def _intercept(self, message: ToScheduler) -> None:
        match message:
            case Generate(room=BootstrapRoom() as room):
                return self._open(message, room)
            case messages.RejectRooms(rooms, text, status):
                for room in rooms:
                    self._reject(room, HandoffError(text, None if status is None else 400 if status < 500 else 503))
                return None
        self._tell_scheduler(message)
        if isinstance(message, messages.Cancel):
            for number in filter(self._open_ids().__contains__, message.ids):
                self._abort(number, ABORTED)
        elif isinstance(message, messages.Control):
            self._on_control(message)
        return None

    def _on_control(self, control: messages.Control) -> None:
        was_paused = self._paused
        match control.command:
            case messages.Pause(mode):
                self._generation_paused = True
                if mode == "abort":
                    self._end_all(ABORTED, messages.PAUSED)
            case messages.Continue():
                self._generation_paused = False
            case messages.HoldHandoffs():
                self._hold = control.id
            case messages.ReleaseHandoffs(refusal):
                if refusal:
                    self._end_all(HandoffError(refusal, 503), Finish("error", refusal, 503))
                self._hold = None
            case messages.SetWeightVersion(version):
                before, self._weights = self._weights, frames.WeightStamp(self._own.weights_digest(), version)
                if self._weights != before:
                    self._on_weights()
        if self._paused != was_paused:
            for each in self._connections():
                self._announce(each)
            if was_paused:
                self._on_resume()

    def _announce(self, peer: PeerConnection) -> None:
        peer.ping = frames.Ping(self._paused)
        peer.post(peer.ping)

    def _end_all(self, reason: HandoffError, finish: Finish) -> None:
        for number in list(self._open_ids()):
            if number not in self._scheduled:  # those are the scheduler's to end
                self._tell_front(Output(number, finish=finish))
            self._abort(number, reason)

    def _completed(self, reply: messages.ControlReply) -> messages.ControlReply:
        def with_handoffs(load: Load) -> Load:
            waiting = load.num_waiting_reqs + self._unscheduled()
            counts = {"num_handoffs": len(self._open_ids()), "handoff_seconds": self._handoff_seconds, **self._totals}
            return replace(load, num_waiting_reqs=waiting, **counts)

        if reply.id == self._hold and self._scheduled:
            reply = replace(reply, error=f"{len(self._scheduled)} requests are running.")
        groups = [*map(with_handoffs, reply.group_loads[:1]), *reply.group_loads[1:]]
        return replace(reply, load=with_handoffs(reply.load), group_loads=groups)

    def _flush(self) -> None:
        if self._outward:
            with self._lock:
                outputs, self._outward = self._outward, []
            self._channel.send(messages.Outputs(outputs))

    async def _keep_time(self) -> None:
        while True:
            await asyncio.sleep(connection.TICK_S)
            with self._lock:
                if not self._paused:
                    self._on_tick()

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        """From either thread."""
        self._tasks.add(task := asyncio.run_coroutine_threadsafe(work, self._loop))
        task.add_done_callback(self._on_task_done)

    def _on_task_done(self, task: Future[None]) -> None:
        self._tasks.discard(task)
        self._crash = self._crash or task.exception()

    def _bind_device(self) -> None:
        """A new thread starts on GPU 0, where pinning memory or waiting for an event would make a context."""
        if self._own.device.type == "cuda":
            torch.cuda.set_device(self._own.device)


def request_digests(request: Generate) -> dict[str, bytes]:
    """What shapes the prefill server's results, each under its name for an error message."""
    parts = {
        "prompts": b"".join([request.input_ids.data, *(image.digest for image in request.images)]),
        "requests for logprobs": msgspec.msgpack.encode(request.logprobs),
        "requests for routed experts": msgspec.msgpack.encode(request.routing_start),
        "values of `max_new_tokens`": msgspec.msgpack.encode(request.sampling.max_new_tokens > 0),
    }
    return {name: hashlib.sha256(value).digest() for name, value in parts.items()}
