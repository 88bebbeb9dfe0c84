"""The decode server's side: fetch a request's state, and only then let the scheduler see the request."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from msgspec.structs import replace

from sgl_engram.configs.allowed_hosts import AllowedHosts
from sgl_engram.configs.model_config import ModelConfig
from sgl_engram.disaggregation import frames
from sgl_engram.disaggregation.channel import HandoffChannel, request_digests
from sgl_engram.disaggregation.connection import Connection, Credentials, HandoffError, Timeouts, deadline
from sgl_engram.disaggregation.kv_staging import KVStaging, state_bytes
from sgl_engram.disaggregation.result_checks import ExpectedResults
from sgl_engram.disaggregation.transport import Transport
from sgl_engram.mem_cache.state_pools import StatePools
from sgl_engram.protocol.channel import Channel
from sgl_engram.protocol.messages import BootstrapRoom, Generate, Output, Prefilled

STAGED_BYTES = 1 << 30  # of state that has been asked for but is not yet in the pools; one prompt may exceed it


class KVReceiver(HandoffChannel):
    def __init__(
        self,
        channel: Channel,
        pools: StatePools,
        config: ModelConfig,
        own: Credentials,
        transport: Transport,
        hosts: AllowedHosts,
        timeouts: Timeouts,
    ) -> None:
        super().__init__(channel, own)
        self._pools, self._config = pools, config
        self._transport, self._hosts, self._timeouts = transport, hosts, timeouts
        self._arrived: dict[int, tuple[KVStaging, asyncio.Event]] = {}
        self._staged, self._turn, self._freed = 0, asyncio.Lock(), asyncio.Event()

    def take(self, number: int) -> KVStaging:
        """Only the scheduler's thread cancels an arrived request, and the scheduler then admits it no more."""
        staged, taken = self._arrived[number]
        self._loop.call_soon_threadsafe(taken.set)
        return staged

    def _divert(self, output: Output) -> bool:
        return False

    async def _hand_off(self, request: Generate, room: BootstrapRoom) -> None:
        async with contextlib.AsyncExitStack() as staging:
            async with self._dial(room, request_digests(request)) as connection:
                # Staging is taken only after this, so that a request with no other half keeps none from others.
                async with deadline(self._timeouts.bootstrap, "its other half did not come"):
                    await connection.expect(frames.Matched)
                # The peer is heard while the request waits for room, since it may give up meanwhile.
                starting = asyncio.create_task(self._start_fetch(connection, len(request.input_ids), staging))
                try:
                    async with deadline(self._timeouts.waiting, "the state did not arrive"), self._matched(request):
                        last, staged = await self._fetch(connection, request, starting), await starting
                finally:
                    starting.cancel()
            if not last.token_ids:  # only scores were asked for
                self._tell_front(last)
                return
            if not staged.complete:
                raise HandoffError("the prefill server left out some of the prompt's state")
            self._tell_front(replace(last, token_ids=[], logprobs=[], finish=None))
            _, taken = self._arrived[request.id] = staged, asyncio.Event()
            staging.callback(self._arrived.pop, request.id)
            self._tell_scheduler(
                replace(request, prefilled=Prefilled(last.token_ids[0], last.logprobs, last.cached_tokens))
            )
            await taken.wait()

    async def _start_fetch(self, connection: Connection, length: int, staging: contextlib.AsyncExitStack) -> KVStaging:
        await staging.enter_async_context(self._room_for(length))
        with contextlib.suppress(HandoffError):  # the receiver will say why
            await connection.send(frames.Start())
        # Pinning new memory is slow, so it happens while the prompt runs, and off this loop.
        device = self._transport.staging
        return await asyncio.to_thread(KVStaging, self._pools.spec, length, device, pinned=device != self._pools.device)

    async def _fetch(self, connection: Connection, request: Generate, staged: asyncio.Task[KVStaging]) -> Output:
        """Returns the prefill's last output. Its earlier ones go to the front."""
        expected = ExpectedResults.of(request, self._config)
        while True:
            match await connection.receive():
                case frames.Piece() as piece:
                    await self._transport.receive(connection, records := (await staged).claim(piece))
                    self._bytes += records.nbytes
                case frames.Results(output):
                    expected.take(output := replace(output, id=request.id))
                    if output.finish:
                        await connection.send(frames.Done())
                        return output
                    self._tell_front(output)
                case other:
                    raise HandoffError(f"the prefill server sent {type(other).__name__} in place of state")

    async def _refuse(self, room: BootstrapRoom, reason: HandoffError) -> None:
        with contextlib.suppress(HandoffError):
            (await self._greet(room, {})).close(reason)

    @contextlib.asynccontextmanager
    async def _room_for(self, length: int) -> AsyncIterator[None]:
        """In order of arrival. Prefill waits for this, so its staging is bounded too."""
        size = state_bytes(self._pools.spec, length)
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
    async def _dial(self, room: BootstrapRoom, digests: dict[str, bytes]) -> AsyncIterator[Connection]:
        """The greeting outlives an abort, which the prefill half could otherwise not hear of."""
        greeting, reason = asyncio.create_task(self._greet(room, digests)), None
        try:
            connection = await asyncio.shield(greeting)
            async with connection.beating():
                yield connection
        except BaseException as error:
            reason = HandoffError.from_ending(error)
            raise
        finally:
            greeting.add_done_callback(lambda _: None if greeting.exception() else greeting.result().close(reason))

    async def _greet(self, room: BootstrapRoom, digests: dict[str, bytes]) -> Connection:
        host = room.host.strip("[]")
        if not self._hosts.admits(host):
            raise HandoffError(f"bootstrap_host {host!r} is not allowed; see --disaggregation-allowed-hosts", 400)
        connection = await Connection.connect(host, room.port)
        try:
            await connection.greet(
                self._own, (room.number, room.index), digests, [*self._pools.paged, *self._pools.rings]
            )
        except HandoffError as error:
            connection.close(error)
            raise
        return connection
