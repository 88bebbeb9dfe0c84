"""What a hand-off costs its own request, and the streams that it joins. Three schedulers share one device.

python benchmark/hand_off.py [--model DIR --length N] [--output FILE]
"""

import asyncio
import contextlib
import itertools
import random
import socket
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from benchmark.load_client import random_prompts
from benchmark.record import parser, record
from benchmark.recorded_prefill import RecordedPrefill
from benchmark.slice_config import SERVED, write_config
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.entrypoints.rank_processes import SchedulerProcess, all_ready, rank_processes
from sgl_engram.protocol.messages import BootstrapRoom, Cancel, Failed, Generate, Outputs, SamplingParams
from sgl_engram.protocol.token_ids import TokenIds

HOST, VOCABULARY = "127.0.0.1", 1000
TRIALS, UNTIMED = 6, 2
STREAMS, STREAM_TOKENS, HAND_OFFS_PER_SECOND, WINDOW_SECONDS = 32, 1900, 10, 1.5


class Client:
    """Stands in for a scheduler's front, so that no HTTP blurs the times at which tokens come."""

    def __init__(self, process: SchedulerProcess) -> None:
        self.send = process.channel.send
        self.times: dict[int, list[float]] = defaultdict(list)
        self._ended: dict[int, asyncio.Event] = defaultdict(asyncio.Event)
        self._listening = asyncio.create_task(self._listen(process))

    async def run(self, request: Generate) -> float:
        """Seconds until its end."""
        began = time.perf_counter()
        self.send(request)
        await self._ended[request.id].wait()
        return time.perf_counter() - began

    async def _listen(self, process: SchedulerProcess) -> None:
        while True:
            for message in await process.receive():
                now = time.perf_counter()
                if isinstance(message, Failed):
                    raise SystemExit(message.message)
                for output in message.outputs if isinstance(message, Outputs) else ():
                    self.times[output.id] += [now] * len(output.token_ids)
                    if output.finish and output.finish.reason == "error":
                        raise SystemExit(output.finish.message)
                    if output.finish:
                        self._ended[output.id].set()


class Bench:
    def __init__(self, whole: Client, prefill: Client, decode: Client, port: int, length: int) -> None:
        self._whole, self._prefill, self._decode, self._port, self._length = whole, prefill, decode, port, length
        self._ids = itertools.count()

    async def first_step(self) -> dict[str, float]:
        """The second token is the first decode step's."""
        whole, split = [], []
        for _ in range(UNTIMED + TRIALS):
            request = self._request(self._length, 2, self._port)
            whole.append(await self._whole.run(replace(request, room=None)))
            split.append((await asyncio.gather(self._prefill.run(request), self._decode.run(request)))[1])
        alone, apart = (1e3 * statistics.median(times[UNTIMED:]) for times in (whole, split))
        return {"second_token_whole_ms": alone, "second_token_split_ms": apart, "first_step_delay_ms": apart - alone}

    async def interference(self) -> dict[str, float]:
        """The replayed requests end with the token that they bring, so the batch stays the same."""
        with contextlib.closing(RecordedPrefill(HOST, self._port)) as recorded:
            taped = self._request(self._length, 1, recorded.port)
            await asyncio.gather(self._prefill.run(taped), self._decode.run(taped))
            streams = [self._request(16, STREAM_TOKENS, self._port) for _ in range(STREAMS)]
            for stream in streams:
                self._decode.send(stream)
            await asyncio.gather(*map(self._prefill.run, streams))
            await self._step_times(streams[0], taped, 0.5)
            quiet, busy = [], []
            for _ in range(2):  # in turns, since the contexts grow
                quiet += await self._step_times(streams[0], None, WINDOW_SECONDS)
                busy += await self._step_times(streams[0], taped, WINDOW_SECONDS)
            if len(self._decode.times[streams[0].id]) >= STREAM_TOKENS:
                raise SystemExit("The streams ended too early.")
            self._decode.send(Cancel([stream.id for stream in streams]))
        figures = {"megabytes": recorded.size / 1e6}
        for name, times in (("quiet", quiet), ("busy", busy)):
            figures |= {f"{name}_step_p{rank}_ms": 1e3 * float(np.percentile(times, rank)) for rank in (50, 99)}
        return figures | {"p99_ratio": figures["busy_step_p99_ms"] / figures["quiet_step_p99_ms"]}

    async def _step_times(self, watched: Generate, taped: Generate | None, seconds: float) -> list[float]:
        times, replays = self._decode.times[watched.id], []
        first = len(times)
        for _ in range(round(seconds * HAND_OFFS_PER_SECOND)):
            if taped:
                number = next(self._ids)  # also a salt, so that decode has none of the pages already
                replays.append(asyncio.create_task(self._decode.run(replace(taped, id=number, cache_salt=str(number)))))
            await asyncio.sleep(1 / HAND_OFFS_PER_SECOND)
        await asyncio.gather(*replays)
        return [later - earlier for earlier, later in itertools.pairwise(times[max(first - 1, 0) :])]

    def _request(self, length: int, tokens: int, port: int) -> Generate:
        number = next(self._ids)
        (ids,) = random_prompts(1, length, VOCABULARY, seed=number)
        return Generate(
            number,
            TokenIds.of(ids),
            SamplingParams(tokens, random.getrandbits(63)),
            room=BootstrapRoom(number, HOST, port),
        )


async def measure(model: dict[str, Any], length: int) -> dict[str, float]:
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    sizes = {"max_total_tokens": STREAMS * 2048 + 8 * length, "max_running_requests": STREAMS + 8}
    common: dict[str, Any] = model | sizes | {"disable_prefill_cuda_graph": True}
    roles: list[dict[str, Any]] = [
        {"max_running_requests": 1},
        {"disaggregation_mode": "prefill", "disaggregation_bootstrap_port": port, "disable_cuda_graph": True},
        {"disaggregation_mode": "decode"},
    ]
    with contextlib.ExitStack() as stack:
        settings = [ServerArgs(**common | role) for role in roles]
        processes = [process for args in settings for process in stack.enter_context(rank_processes(args))]
        await all_ready(processes)
        whole, prefill, decode = map(Client, processes)
        bench = Bench(whole, prefill, decode, port, length)
        return await bench.first_step() | await bench.interference()


def main() -> None:
    command = parser(__doc__)
    command.add_argument("--model", help="a checkpoint, in place of flash-slice with 8 experts and small tables")
    command.add_argument("--length", type=int, default=8192, help="of the prompts that are handed off")
    options = command.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_config(Path(folder), n_routed_experts=8, engram_vocab_size=10_000)
        model = {"model_path": options.model} if options.model else {"model_path": folder, **SERVED}
        figures = asyncio.run(measure(model, options.length))
    record(options.output, {f"hand_off_{name}": value for name, value in figures.items()})


if __name__ == "__main__":
    main()
