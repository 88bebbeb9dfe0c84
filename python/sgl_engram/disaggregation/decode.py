"""The decode server's side: fetch a request's state, and only then let the scheduler see the request."""

import asyncio
import time
from collections.abc import Collection, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field

import torch
from msgspec.structs import replace

from sgl_engram.configs.allowed_hosts import AllowedHosts
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.configs.state import StateSpec
from sgl_engram.disaggregation import frames
from sgl_engram.disaggregation.channel import Deadline, HandoffChannel, LocalServer, request_digests
from sgl_engram.disaggregation.connection import PeerConnection
from sgl_engram.disaggregation.errors import HandoffError
from sgl_engram.disaggregation.kv_staging import KVStaging, state_bytes
from sgl_engram.disaggregation.result_checks import ExpectedResults
from sgl_engram.disaggregation.start_queue import StartQueue
from sgl_engram.protocol.channel import Channel
from sgl_engram.protocol.messages import BootstrapRoom, Cancel, Generate, Output, Prefilled, ToScheduler

STAGED_BYTES = 1 << 30  # of state that has been asked for but is not yet in the pools
_MIN_STAGED_BYTES = 4 << 20  # what a request counts for at least, which bounds the prefill scheduler's queue too


@dataclass(eq=False)
class _Peer:
    """A prefill server."""

    connection: PeerConnection
    paused: bool = False
    staged: int = 0
    handoffs: dict[int, "_Handoff"] = field(default_factory=dict)  # until their state has arrived
    matched: StartQueue = field(default_factory=StartQueue)  # those of them that wait for staging memory


@dataclass(eq=False)
class _State:
    """What a prefill server has sent since its `Begin`. The front sees none of it until the state is used."""

    weights: frames.WeightStamp
    expected: ExpectedResults
    outputs: list[Output] = field(default_factory=list)


@dataclass(eq=False)
class _Handoff:
    request: Generate
    peer: _Peer
    updates_before: int  # how often this server's weights had changed when it came. They may change back
    deadline: Deadline | None
    started_at: float = 0.0
    staged: int = 0
    staging: Future[KVStaging] | None = None
    state: _State | None = None

    @property
    def allocated(self) -> KVStaging | None:
        """Its staging, unless that is still being allocated or could not be."""
        staging = self.staging
        return staging.result() if staging and staging.done() and not staging.exception() else None


class KVReceiver(HandoffChannel):
    def __init__(self, channel: Channel, own: LocalServer, spec: StateSpec, config: ModelConfig) -> None:
        super().__init__(channel, own)
        self._spec, self._config = spec, config
        self._hosts = AllowedHosts(own.args.disaggregation_allowed_hosts or "")
        self._peers: dict[tuple[str, int], _Peer] = {}
        self._handoffs: dict[int, _Handoff] = {}
        self._arrived: dict[int, _Handoff] = {}  # during a pause
        self._queued: dict[int, _Handoff] = {}  # that the scheduler has, and has not imported
        self._withdrawn: list[_Handoff] = []  # queued ones that it has just been told to drop
        self._staged = self._updates = 0

    def receive(self, timeout: float) -> list[ToScheduler]:
        self._withdrawn.clear()
        return super().receive(timeout)

    def take(self, number: int) -> KVStaging:
        """The state of a request that the scheduler has admitted, perhaps in the step in which it is cancelled."""
        with self._lock:
            handoff = self._queued.get(number) or next(each for each in self._withdrawn if each.request.id == number)
            assert handoff.staging and handoff.state
            if number in self._queued:
                if handoff.state.weights.digest != self._weights.digest:
                    raise RuntimeError("state from other weights was about to be imported")
                *earlier, last = handoff.state.outputs
                self._outward += [*earlier, replace(last, token_ids=[], logprobs=[], finish=None)]
                self._forget(handoff)
            return handoff.staging.result()

    def _open(self, request: Generate, room: BootstrapRoom) -> None:
        if peer := self._peer_at(room):
            handoff = _Handoff(request, peer, self._updates, self._bootstrap_deadline())
            self._handoffs[request.id] = peer.handoffs[request.id] = handoff
            peer.connection.post(frames.Open(request.id, (room.number, room.index), request_digests(request)))
        else:
            refusal = f"bootstrap_host {room.host!r} is not allowed; see --disaggregation-allowed-hosts"
            self._report_failure(request.id, HandoffError(refusal, 400))

    def _reject(self, room: BootstrapRoom, reason: HandoffError) -> None:
        if peer := self._peer_at(room):
            peer.connection.post(frames.Reject((room.number, room.index), str(reason), reason.status))

    def _abort(self, number: int, reason: HandoffError) -> None:
        handoff = self._handoffs[number]
        if number in handoff.peer.handoffs:
            handoff.peer.connection.post(frames.Abort(number, str(reason), reason.status))
        if number in self._queued:
            self._withdrawn.append(handoff)
        self._forget(handoff)

    def _fail(self, handoff: _Handoff, error: HandoffError) -> None:
        self._abort(handoff.request.id, error)
        self._report_failure(handoff.request.id, error)

    def _forget(self, handoff: _Handoff) -> None:
        peer = handoff.peer
        for table in (self._handoffs, self._arrived, self._queued, peer.handoffs):
            table.pop(handoff.request.id, None)
        peer.matched.discard(handoff.request.id)
        if handoff.staged:
            self._staged -= handoff.staged
            peer.staged -= handoff.staged
            self._start_matched()

    def _on_weights(self) -> None:
        self._updates += 1
        for number, handoff in list(self._queued.items()):
            if handoff.state and handoff.state.weights.digest != self._weights.digest:
                self._tell_scheduler(Cancel([number]))
                self._recompute(handoff)

    def _on_resume(self) -> None:
        for handoff in list(self._arrived.values()):
            self._deliver(handoff)
        self._start_matched()

    def _on_tick(self) -> None:
        for peer in self._peers.values():
            timed = [] if peer.paused else [each for each in peer.handoffs.values() if each.deadline]
            for handoff in timed:
                if handoff.deadline and (late := handoff.deadline.tick()):
                    self._fail(handoff, late)

    def _connections(self) -> Iterable[PeerConnection]:
        return (peer.connection for peer in self._peers.values())

    def _open_ids(self) -> Collection[int]:
        return self._handoffs

    def _unscheduled(self) -> int:
        return len(self._handoffs) - len(self._queued)

    def _peer_at(self, room: BootstrapRoom) -> _Peer | None:
        """Dials if there is no connection yet. None if the host is not allowed."""
        address = room.host.strip("[]"), room.port
        if address not in self._peers and self._hosts.admits(address[0]):
            peer = self._peers[address] = _Peer(PeerConnection(self._loop))
            self._announce(peer.connection)
            self._spawn(self._serve(address, peer))
        return self._peers.get(address)

    async def _serve(self, address: tuple[str, int], peer: _Peer) -> None:
        async def read() -> None:
            wanted = [each.name for each in self._spec.pools + self._spec.rings]
            await peer.connection.dial(*address, self._secret, self._own.settings, wanted)
            while True:
                if isinstance(frame := await peer.connection.receive(), frames.Chunk):
                    await self._receive_chunk(peer, frame)
                else:
                    with self._lock:
                        self._on_frame(peer, frame)

        error = await peer.connection.run(read())
        with self._lock:
            del self._peers[address]
            for handoff in list(peer.handoffs.values()):
                self._fail(handoff, error)

    def _on_frame(self, peer: _Peer, frame: frames.Frame) -> None:
        if isinstance(frame, frames.Ping):
            peer.paused = frame.paused
            return self._start_matched()
        if not isinstance(frame, frames.Matched | frames.Begin | frames.Results | frames.Abort):
            raise HandoffError(f"the prefill server sent {type(frame).__name__}")
        if handoff := peer.handoffs.get(frame.id):  # or else it has been aborted here meanwhile
            try:
                self._advance(handoff, frame)
            except HandoffError as error:
                self._fail(handoff, error)
        return None

    def _advance(self, handoff: _Handoff, frame: frames.Frame) -> None:
        request, state = handoff.request, handoff.state
        match frame:
            case frames.Abort(_, message, status):
                raise HandoffError.from_peer(message, status)
            case frames.Matched() if not handoff.staged and request.id not in handoff.peer.matched:
                # Staging is taken only now, so that a request with no other half keeps none from others.
                handoff.deadline = None
                handoff.peer.matched.add(request)
                self._start_matched()
            case frames.Begin(_, weights) if handoff.staging:
                if state and (staging := handoff.allocated):
                    staging.rewind()
                handoff.state = _State(weights, ExpectedResults.of(request, self._config))
            case frames.Results(_, output) if state:
                state.expected.take(output)
                state.outputs.append(replace(output, id=request.id))
                if output.finish:
                    self._complete(handoff, has_state=bool(output.token_ids))
            case _:
                raise HandoffError(f"the prefill server sent {type(frame).__name__} out of turn")

    def _start_matched(self) -> None:
        """Flow control. A peer may always have one prompt under way, so a stuck one cannot stop the others."""
        ready = [] if self._paused else [peer for peer in self._peers.values() if not peer.paused]
        while ready := [peer for peer in ready if peer.matched]:
            peer = min(ready, key=lambda each: each.staged)
            handoff = peer.handoffs[peer.matched.first()]
            number, length = handoff.request.id, len(handoff.request.input_ids)
            size = max(state_bytes(self._spec, length), _MIN_STAGED_BYTES)
            if peer.staged and self._staged + size > STAGED_BYTES:
                return
            peer.matched.start(number)
            self._staged += size
            peer.staged += size
            handoff.staged, handoff.started_at, handoff.deadline = size, time.monotonic(), self._transfer_deadline()
            handoff.staging = self._workers.submit(self._allocate, length)
            peer.connection.post(frames.Start(number))

    def _allocate(self, length: int) -> KVStaging:
        """Pinning new memory is slow, so a worker does it while the prompt runs."""
        device = self._own.transport.staging
        staging = KVStaging(self._spec, length, device, pinned=device != self._own.device)
        if device.type == "cuda":
            torch.cuda.current_stream().record_event().synchronize()  # queued steps may have had this memory before
        return staging

    async def _receive_chunk(self, peer: _Peer, chunk: frames.Chunk) -> None:
        handoff, target = peer.handoffs.get(chunk.id), None
        if handoff and handoff.state and (staging := handoff.staging):
            if not staging.done():
                await asyncio.wait([asyncio.wrap_future(staging)])
            target = None if staging.exception() else staging.result().claim(chunk.name, chunk.size)
        if target is None:  # its bytes have to be taken all the same
            target = torch.empty(chunk.size, dtype=torch.uint8)
            with self._lock:
                if handoff := peer.handoffs.get(chunk.id):
                    self._fail(handoff, _unplaced(handoff))
        await self._own.transport.receive(peer.connection, chunk, target)
        self._totals["handoff_bytes"] += chunk.size

    def _complete(self, handoff: _Handoff, has_state: bool) -> None:
        staging, number = handoff.allocated, handoff.request.id
        if has_state and not (staging and staging.complete):
            raise HandoffError("the prefill server left out some of the prompt's state")
        if not self._paused and (error := self._mismatch(handoff)):  # now, so that the prefill half fails too
            raise error
        del handoff.peer.handoffs[number]
        handoff.peer.connection.post(frames.Done(number))
        self._count_finished(handoff.started_at)
        self._arrived[number] = handoff
        if not self._paused:
            self._deliver(handoff)

    def _mismatch(self, handoff: _Handoff) -> HandoffError | None:
        """State that this server's own update has outdated is no error. It is computed again."""
        assert handoff.state
        theirs, ours = handoff.state.weights, self._weights
        if theirs == ours or handoff.updates_before != self._updates:
            return None
        if theirs.version != ours.version:
            return HandoffError.differing("--weight-version", theirs.version, ours.version)
        return HandoffError.differing("model weights", theirs.digest, ours.digest)

    def _deliver(self, handoff: _Handoff) -> None:
        assert handoff.state
        request, last = handoff.request, handoff.state.outputs[-1]
        if error := self._mismatch(handoff):
            self._fail(handoff, error)
        elif handoff.state.weights.digest != self._weights.digest:
            self._recompute(handoff)
        elif not last.token_ids:  # only scores were asked for
            for output in handoff.state.outputs:
                self._tell_front(output)
            self._forget(handoff)
        else:
            self._queued[request.id] = self._arrived.pop(request.id)
            prefilled = Prefilled(last.token_ids[0], last.logprobs, last.cached_tokens)
            self._tell_scheduler(replace(request, prefilled=prefilled))

    def _recompute(self, handoff: _Handoff) -> None:
        """This server runs the prompt itself, as it does after a retraction."""
        self._tell_scheduler(handoff.request)
        self._forget(handoff)


def _unplaced(handoff: _Handoff) -> HandoffError:
    if handoff.staging and handoff.staging.done() and (error := handoff.staging.exception()):
        return HandoffError(f"there is no memory to stage the prompt's state: {error}", 503)
    return HandoffError("the prefill server sent state that does not fit the prompt")
