"""The host's time for a decode step, with real ranks and a runner that takes no time. Each rank needs a core.

python benchmark/host_step.py [--tp-size N] [--attn-dp-size N] [--output FILE]
"""

import asyncio
import itertools
import os
import statistics
import time
from collections.abc import Iterator

from benchmark.load_client import random_prompts
from benchmark.record import parser, record
from sgl_engram.configs.server_args import ServerArgs
from sgl_engram.entrypoints.rank_processes import SchedulerProcess, all_ready, rank_processes
from sgl_engram.entrypoints.scheduler_main import SUBSTITUTE_VARIABLE
from sgl_engram.protocol.messages import Failed, Generate, Outputs, SamplingParams
from sgl_engram.protocol.token_ids import TokenIds

REQUESTS, PROMPT_TOKENS, STEPS, RUNS = 64, 100, 500, 3


async def step_seconds(first_rank: SchedulerProcess, numbers: Iterator[int]) -> float:
    """By the clock, from sending the requests to their last tokens."""
    prompts = [TokenIds.of(ids) for ids in random_prompts(REQUESTS, PROMPT_TOKENS, 1000)]
    began, running = time.perf_counter(), REQUESTS
    for ids in prompts:
        first_rank.channel.send(Generate(next(numbers), ids, SamplingParams(STEPS)))
    while running:
        for message in await first_rank.receive():
            if isinstance(message, Failed):
                raise SystemExit(message.message)
            if isinstance(message, Outputs):
                running -= sum(output.finish is not None for output in message.outputs)
    return (time.perf_counter() - began) / STEPS


async def measure(args: ServerArgs) -> float:
    with rank_processes(args) as processes:
        await all_ready(processes)
        numbers = itertools.count()
        return statistics.median([await step_seconds(processes[0], numbers) for _ in range(RUNS)])


def main() -> None:
    command = parser(__doc__)
    command.add_argument("--tp-size", type=int, default=8)
    command.add_argument("--attn-dp-size", type=int, default=1)
    options = command.parse_args()
    os.environ |= {SUBSTITUTE_VARIABLE: "benchmark.instant_scheduler", "OMP_NUM_THREADS": "1"}
    args = ServerArgs(model_path="none", device="cpu", tp_size=options.tp_size, attn_dp_size=options.attn_dp_size)
    name = f"host_step_{REQUESTS}_tp{args.tp_size}_dp{args.attn_dp_size}_ms"
    record(options.output, {name: 1e3 * asyncio.run(measure(args))})


if __name__ == "__main__":
    main()
