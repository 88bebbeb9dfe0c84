"""The prefill server's side: match a request with its decode half, run the prompt, and send its state as it is made."""

import asyncio
import itertools
import socket
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import torch
from msgspec.structs import replace
from torch import Tensor

from sgl_engram.configs.state import StateSpec
from sgl_engram.disaggregation import frames
from sgl_engram.disaggregation.channel import Deadline, HandoffChannel, LocalServer, request_digests
from sgl_engram.disaggregation.connection import Mailbox, PeerConnection
from sgl_engram.disaggregation.errors import HandoffError
from sgl_engram.disaggregation.kv_staging import state_bytes
from sgl_engram.distributed.groups import bytes_of
from sgl_engram.protocol.channel import Channel
from sgl_engram.protocol.messages import BootstrapRoom, Cancel, Finish, Generate, Output

EARLY_BYTES = 256 << 20  # beside a prompt with more state, the wait for `Start` takes no time


@dataclass(frozen=True)
class Exported:
    """The next records of some pools and rings, by name."""

    records: list[tuple[str, Tensor]]
    filled: torch.cuda.Event | None


@dataclass(eq=False)
class _Run:
    """One attempt at a prompt, all under the same weights. The scheduler knows it by an id of its own."""

    id: int
    handoff: "_Handoff"
    unsent: list[frames.WeightStamp | Exported | Output]
    last: Output | None = None


@dataclass(eq=False)
class _Peer:
    """A decode server."""

    connection: PeerConnection
    outbox: Mailbox[tuple[_Run, frames.WeightStamp | Exported | Output]]
    wanted: Collection[str] = ()
    mismatch: HandoffError | None = None  # in the two servers' settings
    paused: bool = False
    handoffs: dict[int, "_Handoff"] = field(default_factory=dict)  # by the peer's ids


@dataclass(eq=False)
class _Handoff:
    """Whichever half comes first makes it. If that half then leaves, it stays to tell the other why."""

    room: frames.RoomKey
    peer_came_first: bool
    deadline: Deadline | None
    request: Generate | None = None
    peer: _Peer | None = None
    opening: frames.Open | None = None
    failure: HandoffError | None = None
    started_at: float | None = None
    run: _Run | None = None


class KVSender(HandoffChannel):
    def __init__(self, channel: Channel, own: LocalServer, spec: StateSpec, listener: socket.socket) -> None:
        super().__init__(channel, own)
        self._spec, self._run_ids = spec, itertools.count(-1, -1)  # the front's ids count up from 0
        self._peers: set[_Peer] = set()
        self._unmatched: dict[frames.RoomKey, _Handoff] = {}
        self._handoffs: dict[int, _Handoff] = {}  # by the front's ids
        self._runs: dict[int, _Run] = {}
        self._early: _Handoff | None = None  # the one prompt that may run before its `Start`
        self._spawn(self._listen(listener))

    def export(self, number: int, records: Iterable[tuple[str, Tensor]]) -> None:
        """`records` are fresh copies on the device, which queued work has yet to fill."""
        on_host = self._own.transport.staging.type == "cpu"
        staged = [(name, each.to("cpu", non_blocking=True) if on_host else each) for name, each in records]
        filled = torch.cuda.current_stream().record_event() if self._own.device.type == "cuda" else None
        with self._lock:
            if run := self._runs.get(number):
                run.unsent.append(Exported(staged, filled))
                self._advance(run.handoff)

    def _on_outputs(self, outputs: list[Output]) -> None:
        """Every result goes to the decode server, which returns it, so that a router neither loses nor doubles any."""
        for output in outputs:
            if output.id >= 0:  # a request with no other half, such as a health probe
                self._outward.append(output)
            elif (run := self._runs.get(output.id)) is None:
                continue
            elif output.finish and output.finish.reason in ("abort", "error"):
                status: frames.Status = None if output.finish.reason == "abort" else 500
                self._fail(run.handoff, HandoffError(output.finish.message, status))
            else:
                run.unsent.append(output)
                run.last = output
                self._advance(run.handoff)

    def _open(self, request: Generate, room: BootstrapRoom) -> None:
        if handoff := self._enter((room.number, room.index), is_peer=False):
            handoff.request = request
            self._handoffs[request.id] = handoff
            self._match(handoff)
        else:
            self._report_failure(request.id, HandoffError(f"bootstrap_room {room.number} is in use", 400))

    def _reject(self, room: BootstrapRoom, reason: HandoffError) -> None:
        if handoff := self._enter((room.number, room.index), is_peer=False):
            self._fail(handoff, reason)

    def _abort(self, number: int, reason: HandoffError) -> None:
        self._close(self._handoffs[number], reason)

    def _fail(self, handoff: _Handoff, error: HandoffError) -> None:
        if handoff.request:
            self._report_failure(handoff.request.id, error)
        self._close(handoff, error)

    def _close(self, handoff: _Handoff, failure: HandoffError | None) -> None:
        self._cancel_run(handoff)
        if handoff.request:
            del self._handoffs[handoff.request.id]
        if handoff.peer and handoff.opening:
            del handoff.peer.handoffs[handoff.opening.id]
            if failure:
                handoff.peer.connection.post(frames.Abort(handoff.opening.id, str(failure), failure.status))
        if self._early is handoff:
            self._early = None
        handoff.failure, handoff.request, handoff.peer = failure, None, None

    def _cancel_run(self, handoff: _Handoff) -> None:
        if run := handoff.run:
            handoff.run = None
            del self._runs[run.id]
            if run.id in self._scheduled:
                self._tell_scheduler(Cancel([run.id]))

    def _on_weights(self) -> None:
        """Every prompt starts over, so that no state is part old and part new."""
        for run in list(self._runs.values()):
            self._cancel_run(run.handoff)
            self._advance(run.handoff)

    def _on_resume(self) -> None:
        for handoff in self._handoffs.values():
            self._advance(handoff)

    def _on_tick(self) -> None:
        any_paused = any(peer.paused for peer in self._peers)  # it may be holding back a half that is missing here
        timed = {*self._unmatched.values(), *(run.handoff for run in self._runs.values())}
        for handoff in timed:
            paused = handoff.peer.paused if handoff.peer else any_paused and not handoff.failure
            if handoff.deadline and not paused and (late := handoff.deadline.tick()):
                if self._unmatched.get(handoff.room) is handoff:
                    del self._unmatched[handoff.room]
                self._fail(handoff, late)

    def _connections(self) -> Iterable[PeerConnection]:
        return (peer.connection for peer in self._peers)

    def _open_ids(self) -> Collection[int]:
        return self._handoffs

    def _unscheduled(self) -> int:
        return len(self._handoffs) - len(self._runs)

    def _enter(self, room: frames.RoomKey, is_peer: bool) -> _Handoff | None:
        """None if the room already has a half from that side."""
        if room not in self._unmatched:
            handoff = self._unmatched[room] = _Handoff(room, is_peer, self._bootstrap_deadline())
            return handoff
        return None if self._unmatched[room].peer_came_first == is_peer else self._unmatched.pop(room)

    def _match(self, handoff: _Handoff) -> None:
        """Called when either half has come."""
        request, peer, opening = handoff.request, handoff.peer, handoff.opening
        if error := handoff.failure or (peer and peer.mismatch):
            return self._fail(handoff, error)
        if request and peer and opening:
            for name, digest in request_digests(request).items():
                if opening.digests.get(name) != digest:
                    return self._fail(handoff, HandoffError(f"the two servers were given different {name}", 400))
            handoff.deadline = None
            peer.connection.post(frames.Matched(opening.id))
        # An idle device need not wait for decode. One prompt at a time bounds the staging, and wasted work.
        if request and not self._early and state_bytes(self._spec, len(request.input_ids)) <= EARLY_BYTES:
            self._early = handoff
        return self._advance(handoff)

    def _advance(self, handoff: _Handoff) -> None:
        """Runs the prompt if its turn has come, and sends what there is once decode can take it."""
        request, started = handoff.request, handoff.started_at is not None
        if self._paused or not request or not (started or handoff is self._early):
            return
        if (run := handoff.run) is None:
            run = handoff.run = _Run(next(self._run_ids), handoff, [self._weights])
            self._runs[run.id] = run
            first_token = replace(request.sampling, max_new_tokens=min(request.sampling.max_new_tokens, 1))
            self._tell_scheduler(replace(request, id=run.id, sampling=first_token))
        if started and handoff.peer:
            for item in run.unsent:
                handoff.peer.outbox.put((run, item))
            run.unsent.clear()

    async def _listen(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        while True:
            try:
                sock, _ = await self._loop.sock_accept(listener)
                self._spawn(self._serve(_Peer(PeerConnection(self._loop, sock), Mailbox(self._loop))))
            except OSError:  # such as too many open files
                await asyncio.sleep(0.1)

    async def _serve(self, peer: _Peer) -> None:
        async def read() -> None:
            hello = await peer.connection.accept(self._secret)
            peer.wanted, peer.mismatch = set(hello.wanted), _mismatch(self._own.settings, hello.settings)
            with self._lock:
                self._peers.add(peer)
                self._announce(peer.connection)
            while True:
                frame = await peer.connection.receive()
                with self._lock:
                    self._on_frame(peer, frame)

        error = await peer.connection.run(read(), self._send_state(peer))
        with self._lock:
            self._peers.discard(peer)
            for handoff in list(peer.handoffs.values()):
                self._fail(handoff, error)

    def _on_frame(self, peer: _Peer, frame: frames.Frame) -> None:
        match frame:
            case frames.Ping():
                peer.paused = frame.paused
            case frames.Open() if frame.id not in peer.handoffs:
                if handoff := self._enter(frame.room, is_peer=True):
                    handoff.peer, handoff.opening, peer.handoffs[frame.id] = peer, frame, handoff
                    self._match(handoff)
                else:
                    peer.connection.post(frames.Abort(frame.id, f"bootstrap_room {frame.room[0]} is in use", 400))
            case frames.Reject():
                if handoff := self._enter(frame.room, is_peer=True):
                    self._fail(handoff, HandoffError.from_peer(frame.message, frame.status))
            case frames.Start() | frames.Done() | frames.Abort():
                if handoff := peer.handoffs.get(frame.id):  # or else it has been aborted here meanwhile
                    self._on_handoff_frame(handoff, frame)
            case _:
                raise HandoffError(f"the decode server sent {type(frame).__name__} out of turn")

    def _on_handoff_frame(self, handoff: _Handoff, frame: frames.Start | frames.Done | frames.Abort) -> None:
        if isinstance(frame, frames.Abort):
            self._fail(handoff, HandoffError.from_peer(frame.message, frame.status))
        elif isinstance(frame, frames.Start) and handoff.request and handoff.started_at is None:
            handoff.started_at, handoff.deadline = time.monotonic(), self._transfer_deadline()
            if self._early is handoff:
                self._early = None
            self._advance(handoff)
        elif isinstance(frame, frames.Done) and handoff.request and handoff.started_at is not None:
            last = (handoff.run and handoff.run.last) or Output(0)
            stub = Output(handoff.request.id, cached_tokens=last.cached_tokens, queue_seconds=last.queue_seconds)
            self._tell_front(replace(stub, finish=Finish("length")))
            self._count_finished(handoff.started_at)
            self._close(handoff, None)
        else:
            self._fail(handoff, HandoffError(f"the decode server sent {type(frame).__name__} out of turn"))

    async def _send_state(self, peer: _Peer) -> None:
        while True:
            for run, item in await peer.outbox.take():
                if run.handoff.run is not run or not (opening := run.handoff.opening):
                    continue
                if isinstance(item, Exported):
                    await self._send_records(peer, opening.id, item)
                elif isinstance(item, Output):
                    peer.connection.post(frames.Results(opening.id, item))
                else:
                    peer.connection.post(frames.Begin(opening.id, item))

    async def _send_records(self, peer: _Peer, number: int, exported: Exported) -> None:
        if exported.filled and not exported.filled.query():
            await asyncio.to_thread(exported.filled.synchronize)
        for name, records in exported.records:
            for part in bytes_of(records).split(frames.CHUNK_BYTES) if name in peer.wanted else ():
                await self._own.transport.send(peer.connection, frames.Chunk(number, name, len(part)), part)
                self._totals["handoff_bytes"] += len(part)


def _mismatch(prefill: dict[str, str], decode: dict[str, str]) -> HandoffError | None:
    differing = (name for name, value in prefill.items() if decode.get(name) != value)
    return next((HandoffError.differing(name, prefill[name], decode.get(name)) for name in differing), None)
