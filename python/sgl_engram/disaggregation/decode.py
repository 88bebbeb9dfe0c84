"""The decode server's side: fetch a request's state, and only then let the scheduler see the request."""

import asyncio
import contextlib
import ipaddress
import socket
from collections.abc import AsyncIterator
from dataclasses import dataclass

from msgspec.structs import replace

from sgl_engram.disaggregation import frames
from sgl_engram.disaggregation.gate import Gate, prompt_digest
from sgl_engram.disaggregation.link import SILENCE_S, Credentials, HandoffError, Link
from sgl_engram.disaggregation.parcel import Parcel
from sgl_engram.disaggregation.transport import Transport
from sgl_engram.mem_cache.state_pools import StatePools
from sgl_engram.protocol.channel import Channel
from sgl_engram.protocol.messages import Generate, Output, Prefilled, Room

STAGED_BYTES = 1 << 30  # of state that has been asked for but is not yet in the pools; one prompt may exceed it
_NO_TRANSFER = "2.2.2.2"  # SGLang's marker for a request that has no prefill half


@dataclass(frozen=True)
class AllowedHosts:
    """Loopback, and the names, addresses and networks in a list."""

    listed: str

    def admits(self, host: str) -> bool:
        entries = [*self.listed.lower().replace(",", " ").split(), "localhost", "127.0.0.0/8", "::1"]
        for entry in entries:
            with contextlib.suppress(ValueError):
                if entry == host.lower() or ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False):
                    return host != _NO_TRANSFER
        return False


class DecodeGate(Gate):
    def __init__(
        self,
        channel: Channel,
        pools: StatePools,
        vocab_size: int,
        own: Credentials,
        transport: Transport,
        hosts: AllowedHosts,
    ) -> None:
        super().__init__(channel)
        self._pools, self._vocab_size, self._own, self._transport, self._hosts = (
            pools,
            vocab_size,
            own,
            transport,
            hosts,
        )
        self._arrived: dict[int, tuple[Parcel, asyncio.Event]] = {}
        self._staged, self._turn, self._freed = 0, asyncio.Lock(), asyncio.Event()

    def take(self, number: int) -> Parcel:
        """Only the scheduler's thread cancels an arrived request, and the scheduler then admits it no more."""
        parcel, taken = self._arrived[number]
        self._loop.call_soon_threadsafe(taken.set)
        return parcel

    def _intercept(self, output: Output) -> Output:
        return output

    async def _hand_off(self, request: Generate, room: Room) -> None:
        async with contextlib.AsyncExitStack() as staging:
            async with self._dial(room, prompt_digest(request)) as link:
                # The peer is heard while the request waits for room, since it may give up meanwhile.
                starting = asyncio.create_task(self._start_fetch(link, len(request.input_ids), staging))
                try:
                    last, parcel = await self._fetch(link, request.id, starting), await starting
                finally:
                    starting.cancel()
            if not last.token_ids:  # only scores were asked for
                self._outward.append(last)
                return
            if not parcel.complete or len(last.token_ids) > 1 or not 0 <= last.token_ids[0] < self._vocab_size:
                raise HandoffError("the prefill server's state or token does not fit the request")
            self._outward.append(replace(last, token_ids=[], logprobs=[], finish=None))
            _, taken = self._arrived[request.id] = parcel, asyncio.Event()
            staging.callback(self._arrived.pop, request.id)
            self._inward.append(
                replace(request, prefilled=Prefilled(last.token_ids[0], last.logprobs, last.cached_tokens))
            )
            await taken.wait()

    async def _start_fetch(self, link: Link, length: int, staging: contextlib.AsyncExitStack) -> Parcel:
        await staging.enter_async_context(self._room_for(length))
        device = self._transport.staging
        parcel = Parcel(self._pools.spec, length, device, pinned=device != self._pools.device)
        with contextlib.suppress(HandoffError):  # the receiver will say why
            await link.send(frames.Start())
        return parcel

    async def _fetch(self, link: Link, number: int, parcel: asyncio.Task[Parcel]) -> Output:
        """Returns the prefill's last output. Its earlier ones go to the front."""
        while True:
            match await link.receive():
                case frames.Piece() as piece:
                    await self._transport.receive(link, (await parcel).claim(piece))
                case frames.Results(output) if output.finish:
                    await link.send(frames.Done())
                    return replace(output, id=number)
                case frames.Results(output):
                    self._outward.append(replace(output, id=number))
                case other:
                    raise HandoffError(f"the prefill server sent {type(other).__name__} in place of state")

    async def _refuse(self, room: Room, message: str) -> None:
        with contextlib.suppress(HandoffError):
            async with self._dial(room, b""):
                raise HandoffError(message)

    @contextlib.asynccontextmanager
    async def _room_for(self, length: int) -> AsyncIterator[None]:
        """In order of arrival. Prefill waits for this, so its staging is bounded too."""
        spec, page_size = self._pools.spec, self._pools.sizes.page_size
        size = spec.page_bytes(page_size) * length // page_size + spec.stored_window_bytes
        async with self._turn:
            while self._staged and self._staged + size > STAGED_BYTES:
                self._freed.clear()
                await self._freed.wait()
            self._staged += size
        try:
            yield
        finally:
            self._staged -= size
            self._freed.set()

    @contextlib.asynccontextmanager
    async def _dial(self, room: Room, prompt: bytes) -> AsyncIterator[Link]:
        link, reason = Link(await self._connect(room.host.strip("[]"), room.port)), None
        try:
            await link.greet(self._own, room.number, prompt, [*self._pools.paged, *self._pools.rings])
            async with link.beating():
                yield link
        except BaseException as error:
            reason = str(error) or "the request was aborted"
            raise
        finally:
            link.close(reason)

    async def _connect(self, host: str, port: int) -> socket.socket:
        if not self._hosts.admits(host):
            raise HandoffError(f"bootstrap_host {host!r} is not allowed; see --disaggregation-allowed-hosts")
        try:
            return await asyncio.to_thread(socket.create_connection, (host, port), SILENCE_S)
        except (OSError, UnicodeError) as error:
            raise HandoffError(f"the prefill server at {host}:{port} cannot be reached: {error}") from None
