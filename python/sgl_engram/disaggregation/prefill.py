"""The prefill server's side: meet the decode half, run the prompt, and send its state as it is made."""

import asyncio
import contextlib
import socket
import threading
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass, field

import torch
from msgspec.structs import replace
from torch import Tensor

from sgl_engram.configs.state import StateSpec
from sgl_engram.disaggregation import frames
from sgl_engram.disaggregation.channel import HandoffChannel, request_digests
from sgl_engram.disaggregation.connection import Connection, Credentials, HandoffError, Timeouts, deadline
from sgl_engram.disaggregation.kv_staging import state_bytes
from sgl_engram.disaggregation.transport import Transport
from sgl_engram.protocol.channel import Channel
from sgl_engram.protocol.messages import BootstrapRoom, Cancel, Finish, Generate, Output

EARLY_BYTES = 256 << 20  # beside a prompt with more state, a handshake takes no time


@dataclass(frozen=True)
class Exported:
    pieces: list[tuple[frames.Piece, Tensor]]
    wait: Callable[[], None]  # until the tensors are filled


@dataclass(frozen=True)
class Export:
    """A running request's way to its peer."""

    staging: torch.device
    queue: asyncio.Queue[Exported | Output] = field(default_factory=asyncio.Queue)
    _loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)

    def put(self, item: Exported | Output) -> None:
        """From the scheduler's thread."""
        self._loop.call_soon_threadsafe(self.queue.put_nowait, item)


@dataclass
class _Match:
    """The half that comes first waits here. The request's task does the work, and the peer's reads the connection."""

    first: str
    expiry: asyncio.TimerHandle
    peer: asyncio.Future[tuple[Connection, frames.Hello]] = field(default_factory=asyncio.Future)
    started: asyncio.Event = field(default_factory=asyncio.Event)
    closed: asyncio.Future[HandoffError | None] = field(default_factory=asyncio.Future)

    def close(self, reason: HandoffError | None) -> None:
        if not self.closed.done():
            self.closed.set_result(reason)


class KVSender(HandoffChannel):
    def __init__(
        self,
        channel: Channel,
        spec: StateSpec,
        listener: socket.socket,
        own: Credentials,
        transport: Transport,
        timeouts: Timeouts,
    ) -> None:
        super().__init__(channel, own)
        self._spec, self._transport, self._timeouts = spec, transport, timeouts
        self._early: set[int] = set()  # the request, if any, that runs before its peer has room for it
        self._early_lock = threading.Lock()
        self._rooms: dict[tuple[int, int], _Match] = {}
        self.exports: dict[int, Export] = {}
        self._listening = self._start(self._listen(listener))

    def _divert(self, output: Output) -> bool:
        """Every result goes to the decode server, which returns it, so that a router neither loses nor doubles any."""
        if export := self.exports.get(output.id):
            export.put(output)
        return True

    def _set_weight_version(self, version: str) -> None:
        """A prompt that has run early must run again, or a peer would take its state for that of the new weights."""
        super()._set_weight_version(version)
        with self._early_lock:
            if outdated := [number for number in self._early if self.exports.pop(number, None)]:
                self._tell_scheduler(Cancel(outdated))

    async def _hand_off(self, request: Generate, room: BootstrapRoom) -> None:
        place = self._enter((room.number, room.index), "request")
        try:
            await _first_of(_until_closed(place), self._serve(request, place))
            self._tell_front(Output(request.id, finish=Finish("length")))
        except BaseException as error:
            place.close(HandoffError.from_ending(error))
            raise
        finally:
            self.exports.pop(request.id, None)

    async def _refuse(self, room: BootstrapRoom, reason: HandoffError) -> None:
        with contextlib.suppress(HandoffError):  # the room is another request's
            self._enter((room.number, room.index), "request").close(reason)

    def _enter(self, key: tuple[int, int], half: str) -> _Match:
        """A room is known by its number until both halves have come, so the later learns if the earlier has left."""
        if (room := self._rooms.get(key)) is None:
            room = self._rooms[key] = _Match(half, self._loop.call_later(self._timeouts.bootstrap, self._expire, key))
        elif room.first == half:
            raise HandoffError(f"bootstrap_room {key[0]} is in use", 400)
        else:
            self._rooms.pop(key).expiry.cancel()
        return room

    def _expire(self, key: tuple[int, int]) -> None:
        late = HandoffError(f"its other half did not come within {self._timeouts.bootstrap:g} s", 504)
        self._rooms.pop(key).close(late)

    async def _listen(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        peers = set()
        while True:
            try:
                sock, _ = await self._loop.sock_accept(listener)
            except OSError:  # such as too many open files
                await asyncio.sleep(0.1)
                continue
            peers.add(task := asyncio.create_task(self._host(Connection(sock))))
            task.add_done_callback(peers.discard)

    async def _host(self, connection: Connection) -> None:
        room = reason = None
        try:
            hello = await connection.welcome(self._own)
            room = self._enter(hello.room, "peer")
            self._own.check_identity(hello.identity)
            if hello.digests:
                room.peer.set_result((connection, hello))
            async with connection.beating():
                await _first_of(_until_closed(room), _hear(connection, room))
        except Exception as error:
            reason = HandoffError.from_ending(error)
        finally:
            if room:
                room.close(reason)
            connection.close(reason)

    async def _serve(self, request: Generate, room: _Match) -> None:
        with contextlib.ExitStack() as head_start:
            head_start.enter_context(self._running_early(request))
            connection, hello = await asyncio.shield(room.peer)
            for name, digest in request_digests(request).items():
                if hello.digests.get(name) != digest:
                    raise HandoffError(f"the two servers were given different {name}", 400)
            async with deadline(self._timeouts.waiting, "the state was not handed over"), self._matched(request):
                await connection.send(frames.Matched())
                await room.started.wait()
                head_start.close()
                last = await self._stream(self.exports.get(request.id) or self._run(request), connection, hello.wanted)
                self._tell_front(Output(request.id, cached_tokens=last.cached_tokens, queue_seconds=last.queue_seconds))
                await _until_closed(room)  # by the peer, once it has everything

    @contextlib.contextmanager
    def _running_early(self, request: Generate) -> Iterator[None]:
        """An idle device need not wait for a handshake. One prompt at a time bounds the staging, and wasted work."""
        with self._early_lock:
            if not self._early and state_bytes(self._spec, len(request.input_ids)) <= EARLY_BYTES:
                self._early.add(request.id)
                self._run(request)
        try:
            yield
        finally:
            with self._early_lock:
                self._early.discard(request.id)

    def _run(self, request: Generate) -> Export:
        export = self.exports[request.id] = Export(self._transport.staging)
        first_token = replace(request.sampling, max_new_tokens=min(request.sampling.max_new_tokens, 1))
        self._tell_scheduler(replace(request, sampling=first_token))
        return export

    async def _stream(self, export: Export, connection: Connection, wanted: list[str]) -> Output:
        """Returns the last output."""
        while True:
            item = await export.queue.get()
            if isinstance(item, Exported):
                await asyncio.to_thread(item.wait)
                for piece, records in item.pieces:
                    if piece.name in wanted:
                        await self._transport.send(connection, piece, records)
                        self._bytes += records.nbytes
                continue
            if item.finish and item.finish.reason in ("abort", "error"):
                raise HandoffError(item.finish.message, None if item.finish.reason == "abort" else 500)
            await connection.send(frames.Results(item))
            if item.finish:
                return item


async def _hear(connection: Connection, room: _Match) -> None:
    await connection.expect(frames.Start)
    room.started.set()
    await connection.expect(frames.Done)


async def _until_closed(room: _Match) -> None:
    if reason := await asyncio.shield(room.closed):
        raise HandoffError(str(reason), reason.status)


async def _first_of(*works: Coroutine[None, None, object]) -> None:
    """Ends as the first of them to end does, or the earlier listed in a tie, and cancels the others."""
    tasks = list(map(asyncio.create_task, works))
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    next(task for task in tasks if not task.cancelled()).result()
